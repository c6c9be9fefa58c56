package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

// longTurns cuts the time to start many VMs in the emulated machine, where a switch between two is dear.
// Only that machine has the variable set, so a real host's scheduler is left alone.
const longTurns = `if [ -n "$ROLLFARM_OUTER_CALIBRATION" ]; then (
	echo 0 >/sys/module/kvm/parameters/halt_poll_ns
	cd /sys/kernel/debug/sched
	echo none >preempt
	echo 400000000 >latency_ns
	echo 100000000 | tee min_granularity_ns >wakeup_granularity_ns
) || true; fi
`

// measureInLab runs this program under deploy/lab, which emulates a machine only where KVM does not work.
func measureInLab(ctx context.Context, scratch string, n int) (c crowd, err error) {
	self, errSelf := os.Executable()
	program, errProgram := filepath.Abs(*rig.Program)
	guest, errGuest := filepath.Abs(cmp.Or(os.Getenv("ROLLFARM_GUEST"), program+"-guest"))
	bin := filepath.Join(scratch, "bin")
	err = errors.Join(errSelf, errProgram, errGuest, os.Mkdir(bin, 0o755))
	for name, path := range map[string]string{"density": self, "rollfarm": program, "rollfarm-guest": guest} {
		err = errors.Join(err, os.Symlink(path, filepath.Join(bin, name)))
	}
	if err != nil {
		return c, err
	}
	// Admission keeps room for a new rollout's whole limit, and a twentieth of the host.
	memory := fmt.Sprint(3072+11*n, "M")
	command := longTurns + fmt.Sprintf(`ROLLFARM_HOME="${ROLLFARM_TEST_HOME:-$ROLLFARM_HOME}" density -raw -runtime firecracker -vms %d -watch %v -rollfarm rollfarm`, n, *watch)
	lab := rig.Command(ctx, "go", "run", "./deploy/lab", "-bin", bin, "-memory", memory, command)
	lab.Env = append(os.Environ(), "CGO_ENABLED=0") // it is its own machine's init, which has no C library
	var printed bytes.Buffer
	lab.Stdout, lab.Stderr = io.MultiWriter(&printed, os.Stderr), os.Stderr
	if err := lab.Run(); err != nil {
		return c, fmt.Errorf("the lab: %w", err)
	}
	for line := range bytes.Lines(printed.Bytes()) {
		if json.Unmarshal(line, &c) == nil && c.VMs == n {
			return c, nil
		}
	}
	return c, errors.New("the lab printed no figures")
}
