package sandboxtest

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
)

func (s *suite) timeLimits(t *testing.T) {
	b := s.fork(t)
	const cpu = 100 * time.Millisecond
	scaled := time.Duration(float64(cpu) * s.snapshot.Info().CPUScale)

	// The work is an orphan's, so only counting the whole tree sees it.
	spin := shell("(setsid sh -c 'while :; do :; done' &); sleep 600")
	spin.CPUTime = cpu
	if got := b.expectStatus(spin, process.Timeout); got.CPU < scaled || got.CPU > 30*time.Second+scaled {
		t.Errorf("stopped after %v of CPU, with a limit of %v", got.CPU, scaled)
	}
	b.expect(shell(sleepers), "0")

	nap := shell("sleep 1")
	nap.CPUTime = 5 * cpu
	b.expectStatus(nap, process.Exited) // waiting is not CPU time

	hang := python("import time; time.sleep(600)")
	hang.WallTime = 300 * time.Millisecond
	b.expectStatus(hang, process.Timeout)

	var asked atomic.Bool
	nap.WallTime, nap.Paused = 300*time.Millisecond, func() bool { asked.Store(true); return true }
	b.expectStatus(nap, process.Exited)
	equal(t, asked.Load(), true)
}

func (s *suite) outputLimit(t *testing.T) {
	b := s.fork(t)
	flood := shell("yes")
	flood.Output = 100_000
	equal(t, b.expectStatus(flood, process.OutputLimit).stdout == strings.Repeat("y\n", 50_000), true)
	flood.Argv = []string{"sh", "-c", "yes >&2"}
	equal(t, len(b.expectStatus(flood, process.OutputLimit).stderr), 100_000)
	flood.Argv = []string{"head", "-c", "100000", "/dev/zero"}
	equal(t, len(b.expectStatus(flood, process.Exited).stdout), 100_000)
}

func (s *suite) memoryLimit(t *testing.T) {
	b := s.fork(t)
	if got := b.expectStatus(python("x = b'x' * (64 << 20)"), process.Exited); got.Code != 0 || got.PeakMemory < 64<<20 {
		t.Errorf("half the limit gave %+v", got)
	}
	b.expectStatus(python("import time; x = b'x' * (200 << 20); time.sleep(5)"), process.MemoryLimit)
	b.expectStatus(shell("exit 1"), process.Exited)
}

func (s *suite) processLimit(t *testing.T) {
	b, neighbour := s.fork(t), s.fork(t)
	b.expectStatus(shell("for i in $(seq 200); do sleep 600 & done; wait"), process.ProcessLimit)
	bomb := shell("f() { f | f & }; f; exec sleep 600")
	bomb.WallTime, bomb.CPUTime = time.Second, 200*time.Millisecond
	if got := b.run(bomb); got.Code == 0 {
		t.Errorf("a fork bomb gave %+v", got.Exit)
	}
	b.expect(shell(sleepers), "0")
	neighbour.expect(shell("echo unharmed"), "unharmed")
}

func (s *suite) diskLimit(t *testing.T) {
	b := s.fork(t)
	if s.snapshot.Info().FilesInMemory {
		t.Log("this host keeps files in memory, so writing more than the memory limit is not tried")
	} else {
		b.expect(shell("dd if=/dev/zero of=/tmp/big bs=1M count=160 status=none && stat -c %s /tmp/big"), "167772160")
	}
	got := b.run(shell("dd if=/dev/zero of=/tmp/bigger bs=1M count=300"))
	if got.Status != process.DiskLimit && (got.Status != process.MemoryLimit || !s.snapshot.Info().FilesInMemory) {
		t.Errorf("filling the disk gave %+v", got)
	}
}

// rates checks only that things take at least as long as a limit makes them, which no load can undo.
func (s *suite) rates(t *testing.T) {
	env := s.environment()
	env.Limits.CPUs, env.Limits.DiskRate = 0.25, 2<<20
	b := forkOf(t, s.acquire(t, env))
	t.Run("cores", func(t *testing.T) {
		s.skipIfNoted(t, "limits.cpus")
		start := time.Now()
		got := b.run(python("import os, time\nos.fork()\nwhile time.process_time() < 0.25: pass\ntry: os.wait()\nexcept OSError: pass"))
		if took := time.Since(start); got.Code != 0 || took < 2*got.CPU {
			t.Errorf("%v of CPU took %v on a quarter of a core: %+v", got.CPU, took, got)
		}
	})
	t.Run("disk", func(t *testing.T) {
		s.skipIfNoted(t, "limits.disk_rate")
		start := time.Now()
		b.expect(shell("dd if=/dev/zero of=/tmp/file bs=256k count=24 conv=fsync status=none"), "")
		if took := time.Since(start); took < 2*time.Second {
			t.Errorf("6 MiB were written in %v at 2 MiB a second", took)
		}
	})
}

// skipIfNoted skips a test of what the runtime says it cannot do here.
func (s *suite) skipIfNoted(t *testing.T, subject string) {
	for _, note := range s.notes {
		if strings.Contains(note, subject) {
			t.Skip(note)
		}
	}
}

func (s *suite) killEverything(t *testing.T) {
	b := s.fork(t)
	for _, command := range []process.Command{
		python("import os, signal; os.getppid() and os.kill(os.getppid(), signal.SIGSTOP); print('done')"),
		python("import os, signal; os.getppid() and os.kill(os.getppid(), signal.SIGKILL); print('done')"),
		shell("for s in TERM INT QUIT ABRT SEGV HUP USR1 PIPE; do kill -$s 1 -1; done 2>/dev/null; kill -STOP -1; kill -KILL -1; echo done"),
	} {
		command.WallTime = 2 * time.Second
		equal(t, b.run(command).stdout, "done\n")
	}
	fallback := shell("echo alive")
	fallback.Python = &process.Python{Args: []string{"-c", "print('alive')"}}
	b.expect(fallback, "alive")
}
