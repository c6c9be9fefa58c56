package qemu

import (
	"context"
	"regexp"
	"strconv"
	"time"
)

// cpuState finds a CPU's flags, and whether it is halted, in the monitor's listing of registers.
var cpuState = regexp.MustCompile(`[RE]FL=([0-9a-f]+) .* HLT=([01])`)

// kernelStuck reports whether some CPU runs with interrupts off whenever it is
// looked at. Only the kernel can turn them off, and a sound one does so for moments.
func (m *monitor) kernelStuck() bool {
	const looks, interruptFlag = 20, 1 << 9
	m.mu.Lock()
	defer m.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	deaf := map[int]int{} // by CPU, the looks that found it so
	for look := 1; look <= looks; look++ {
		stuck := false
		for cpu, state := range cpuState.FindAllStringSubmatch(m.registers(ctx), -1) {
			if flags, _ := strconv.ParseUint(state[1], 16, 64); flags&interruptFlag == 0 && state[2] == "0" {
				deaf[cpu]++
			}
			stuck = stuck || deaf[cpu] == look
		}
		if !stuck {
			return false
		}
		time.Sleep(100 * time.Millisecond)
	}
	return true
}

// registers lists those of every CPU, or nothing if QEMU does not answer.
func (m *monitor) registers(ctx context.Context) (listing string) {
	const ask = `{"execute":"human-monitor-command","id":"registers","arguments":{"command-line":"info registers -a"}}`
	if _, err := m.socket.WriteString(ask); err == nil {
		_ = m.await(ctx, func(r reply) bool {
			listing, _ = r.Return.(string)
			return r.ID == "registers"
		})
	}
	return listing
}
