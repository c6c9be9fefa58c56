package vm

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/worker/host"
)

const panicPrefix = "Kernel panic - not syncing: "

// provokedPanics are in the reasons for those panics that a command can bring about. Any
// other takes a fault in the kernel itself, which no command can order: it has no
// capability to load a module or touch a device.
var provokedPanics = []string{"sysrq", "Attempted to kill init", "Out of memory", "deadlocked on memory"}

// orderedEnds are what the kernel prints, at any log level, when it is told to reset or power off.
var orderedEnds = []string{"sysrq: ", "reboot: "}

// Crash is asked about a VMM whose guest has stopped answering. It returns an error if the way
// that the machine stopped shows that the guest's commands were not the cause.
// kernelStuck reports whether the guest of a VMM that still runs takes no more interrupts.
func Crash(vmm *host.Process, kernelStuck func() bool) error {
	if err := vmm.Disturbed(); err != nil {
		return err
	}
	exitCode := 0
	select {
	case <-vmm.Done():
		exitCode = vmm.ExitCode()
	default:
		if !kernelStuck() {
			return nil // a command can starve or wreck the guest agent
		}
	}
	if err := crashIn(vmm.Log(), exitCode); err != nil {
		return vmm.Explain(err)
	}
	return nil
}

// crashIn reads a stopped machine's output, which has the guest's console. A command can have the
// kernel print its words, though not after the kernel's own last ones, so only the last panic counts.
func crashIn(output string, exitCode int) error {
	lastWords, panicked := output, false
	if at := strings.LastIndex(output, panicPrefix); at >= 0 {
		lastWords, panicked = output[at+len(panicPrefix):], true
	}
	reason, _, _ := strings.Cut(lastWords, "\n")
	switch {
	case containsAny(lastWords, orderedEnds), panicked && containsAny(reason, provokedPanics):
		return nil // the exit code says nothing then, as a reset may end in a triple fault
	case panicked:
		return errors.New("the guest's kernel crashed of a fault of its own or of its CPU")
	case exitCode < 0:
		return errors.New("the VMM crashed")
	case exitCode > 0:
		return fmt.Errorf("the VMM failed with exit code %d", exitCode)
	case output == "":
		return errors.New("the guest's kernel stopped without a word")
	}
	return nil
}

func containsAny(text string, phrases []string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}
