package vm

import "testing"

// Invariant 2.
func TestCrashIsTheFarmsOnlyIfNoCommandOrderedIt(t *testing.T) {
	const (
		oops = "[ 9.1] general protection fault\n[ 9.2] Kernel panic - not syncing: Fatal exception\n" +
			"[ 9.3] Kernel Offset: disabled"
		crash = "[ 9.4] sysrq: Trigger a crash\n[ 9.5] Kernel panic - not syncing: sysrq triggered crash\n" +
			"[ 9.6] CPU: 0 PID: 90 Comm: Fatal exception Not tainted"
	)
	for _, c := range []struct {
		name, output string
		exitCode     int
		farms        bool
	}{
		{"an oops", oops, 0, true},
		{"an oops long after a harmless request", "[ 1.0] sysrq: Emergency Sync\n" + oops, 0, true},
		{"a double fault", "[ 9.2] Kernel panic - not syncing: Machine halted.", 0, true},
		{"a triple fault under QEMU", "", 0, true},
		{"a triple fault under Firecracker", "Unexpected exit reason on vcpu run: Shutdown", 1, true},
		{"a VMM that a signal ended", "", -1, true},
		{"an ordered panic", crash, 0, false},
		{"an ordered panic whose reset ends in a triple fault", crash + "\nUnexpected exit reason", 1, false},
		{"an ordered panic after a forged oops", oops + "\n" + crash, 0, false},
		{"an ordered reset", "[ 9.4] sysrq: Resetting", 0, false},
		{"an ordered reset after a forged oops", oops + "\n[ 9.4] sysrq: Resetting", 0, false},
		{"a forged oops in a power-off", "[ 9.0] sysrq: Power Off\n" + oops + "\n[ 9.4] reboot: Power down", 0, false},
		{"a reset hidden in a flood", "[ 9.4] task:sh state:S", 0, false},
		{"a killed guest agent", "[ 9.2] Kernel panic - not syncing: Attempted to kill init! exitcode=0x9", 0, false},
		{"exhausted memory", "[ 9.2] Kernel panic - not syncing: System is deadlocked on memory", 0, false},
	} {
		if err := crashIn(c.output, c.exitCode); (err != nil) != c.farms {
			t.Errorf("%s gave %v", c.name, err)
		}
	}
}
