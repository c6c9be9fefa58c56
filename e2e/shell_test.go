package e2e

import (
	"io"
	"os"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

const shellJob = `
agent: {command: "true", env: {GIVEN: by-the-agent}, files: {/agent/tool: of-the-harness}}
score: {type: script, run: "true", files: {hidden: secret}}
environment: {network: {allow: [allowed.invalid]}}
tasks:
  - {id: first}
  - {id: second, prompt: the-prompt, files: {notes: of-the-task}}
`

func TestShellTakesAPipe(t *testing.T) {
	job := writeJob(t, shellJob)
	cmd, output := rollfarm(t, "shell", job, "second", "--runtime", needRuntime(t, workertest.RuntimeName()))
	cmd.Stdin = strings.NewReader(`echo $(ls) $(cat notes /agent/tool $ROLLFARM_PROMPT_FILE) $GIVEN $ROLLFARM_TASK_ID ${http_proxy%:*}; (exit 7)`)
	_ = cmd.Run()
	want := "notes of-the-taskof-the-harnessthe-prompt by-the-agent second http://127.0.0.1\n"
	if code := cmd.ProcessState.ExitCode(); code != 7 || !strings.HasSuffix("\n"+output.String(), "\n"+want) {
		t.Errorf("it exited with %d after:\n%s", code, output)
	}
	if printed := expectExit(t, 2, "shell", job, "secnod"); !strings.Contains(printed, `did you mean "second"?`) {
		t.Errorf("no advice in: %s", printed)
	}
}

func TestShellOnATerminal(t *testing.T) {
	cmd, _ := rollfarm(t, "shell", writeJob(t, shellJob), "--runtime", needRuntime(t, workertest.RuntimeName()))
	keyboard, terminal, err := pty.Open()
	if err != nil {
		t.Skipf("this host has no pseudo-terminals: %v", err)
	}
	defer func() { _, _ = keyboard.Close(), terminal.Close() }()
	resize := func(rows, cols uint16) {
		if err := pty.Setsize(terminal, &pty.Winsize{Rows: rows, Cols: cols}); err != nil {
			t.Fatal(err)
		}
	}
	resize(30, 100)
	before, _ := term.GetState(int(terminal.Fd()))
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = terminal, terminal, terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	screen := watchScreen(t, keyboard)
	press := func(keys, await string) {
		t.Helper()
		_, _ = io.WriteString(keyboard, keys)
		screen(await)
	}
	screen("/workspace# ")
	press("echo $ROLLFARM_TASK_ID $(stty size)\r", "first 30 100")
	resize(40, 120)
	press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo resized-$((1+1))\r", "resized-2")
	press("sh -c 'echo asleep-$((1+1)); exec sleep 600'\r", "asleep-2")
	press("\x03", "/workspace# ") // interrupts the sleep, not rollfarm
	press("exit 5\r", "exit")
	_ = cmd.Wait()
	after, _ := term.GetState(int(terminal.Fd()))
	if code := cmd.ProcessState.ExitCode(); code != 5 || !reflect.DeepEqual(before, after) {
		t.Errorf("it exited with %d, and left the terminal %v, which was %v", code, after, before)
	}
}

// watchScreen returns a function that waits for text to appear after the last that it waited for.
func watchScreen(t *testing.T, terminal *os.File) (await func(text string)) {
	pieces := make(chan string, 1024)
	go func() {
		for buffer := make([]byte, 4096); ; {
			n, err := terminal.Read(buffer)
			if err != nil {
				return
			}
			pieces <- string(buffer[:n])
		}
	}()
	var unread string
	return func(text string) {
		t.Helper()
		for !strings.Contains(unread, text) {
			select {
			case piece := <-pieces:
				unread += piece
			case <-time.After(3 * time.Minute):
				t.Fatalf("%q never appeared after:\n%s", text, unread)
			}
		}
		_, unread, _ = strings.Cut(unread, text)
	}
}
