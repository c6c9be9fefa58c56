package sandboxtest

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// traceChangesNothing runs what a tracer could disturb, with and without one.
func (s *suite) traceChangesNothing(t *testing.T) {
	const program = `import os, signal, sys, threading
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
os.kill(os.getpid(), signal.SIGUSR1)
sys.stdout.flush()
if (pid := os.fork()) == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
    os._exit(7)
print(os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]), os.waitpid(pid, os.WNOHANG))
os.kill(pid, signal.SIGCONT)
print(os.waitpid(pid, 0)[1] >> 8, flush=True)
threading.Thread(target=os.execvp, args=("sh", ["sh", "-c", "exit 9"])).start()
threading.Event().wait()
`
	for command, want := range map[string]string{
		"python3 a.py":          "exited 9 handled\nTrue (0, 0)\n7\n",
		"python3 a.py; echo $?": "exited 0 handled\nTrue (0, 0)\n7\n9\n",
		"kill -PWR 1; sleep 99 & kill $!; wait $!; echo $?": "exited 0 143\n",
	} {
		for _, untraced := range []bool{true, false} {
			who := commandAgent(command)
			who.Untraced = untraced
			row := s.rollout(t, tasks.Task{Files: []tasks.File{{Path: "a.py", Text: program}}}, who, "")
			equal(t, fmt.Sprint(row.AgentStatus, " ", *row.ExitCode, " ", row.Stdout), want)
		}
	}
	row := s.rollout(t, tasks.Task{}, commandAgent("for i in $(seq 200); do sleep 99 & done; sleep 5; exit 1"), "")
	equal(t, row.AgentStatus, "process_limit")
}

func (s *suite) programRules(t *testing.T) {
	digests := strings.Fields(s.fork(t).output(shell("sha256sum /bin/true /bin/sh | cut -c-64")))
	const byMemory = `import os
fd = os.memfd_create("x")
os.write(fd, open("/bin/true", "rb").read())
os.execve(fd, ["true"], {})`
	const untraced = `import ctypes, os
clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
if ctypes.CDLL(None).syscall(clone, 0x800000 | 17, 0, 0, 0, 0) == 0:
    os._exit(0)
print(ctypes.get_errno() or os.waitpid(-1, 0))`
	who := commandAgent(`cp /bin/true copy; ln copy hard; ln -s /bin/true soft; cp /bin/false swapped; ./swapped; cat copy > swapped
for p in /bin/true ./copy ./hard ./soft ./swapped 'python3 memory.py' /bin/false; do $p; echo $?; done; python3 untraced.py 2>&1 | grep -c ChildProcessError`)
	who.Programs = &tasks.ProgramRules{Deny: digests[:1]}
	row := s.rollout(t, tasks.Task{Files: []tasks.File{{Path: "memory.py", Text: byMemory}, {Path: "untraced.py", Text: untraced}}}, who, "")
	equal(t, row.Stdout, "137\n137\n137\n137\n137\n137\n1\n1\n")
	equal(t, fmt.Sprint(row.Flags), "[denied_program]")

	// Whether a child or its parent's event reaches the tracer first is a race, so there are many.
	const adopted = `import ctypes, os
clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
for _ in range(30):
    if ctypes.CDLL(None).syscall(clone, 0x8000 | 17, 0, 0, 0, 0) == 0:
        os.execv("/bin/true", ["true", "--version"])`
	who.Command = "exec python3 adopted.py"
	equal(t, s.rollout(t, tasks.Task{Files: []tasks.File{{Path: "adopted.py", Text: adopted}}}, who, "").Stdout, "")

	who = commandAgent("/bin/true; /bin/false")
	who.Programs = &tasks.ProgramRules{Allow: digests}
	equal(t, traced(s.rollout(t, tasks.Task{}, who, "")), "1<0 sh -c /bin/true; /bin/fa = 137\n2<1 /bin/true = 0\n3<1 /bin/false = denied\n[denied_program] false")

	// Rules hold without a trace, and for the first program.
	who.Programs, who.Untraced, who.Command = &tasks.ProgramRules{Allow: digests[:1]}, true, "echo ran"
	row = s.rollout(t, tasks.Task{}, who, "")
	equal(t, fmt.Sprint(*row.ExitCode, row.Stdout), "137")
}

// rulesAcrossCommands has a process that one command left try to free the next one from the tracer.
func (s *suite) rulesAcrossCommands(t *testing.T) {
	box := s.fork(t)
	rules := &process.Trace{Deny: []string{box.output(shell("sha256sum /bin/true | cut -c-64"))}}
	// It spares its own command, which so many signals could keep from ending.
	left := shell("(while kill -0 $$; do :; done; while :; do kill -CONT -1; done) > /dev/null 2>&1 &")
	left.Trace, left.KeepBackground = rules, true
	box.output(left)
	for range 20 {
		if got := box.run(process.Command{Argv: []string{"/bin/true", "--version"}, Trace: rules}); got.stdout != "" || got.Code < 128 {
			t.Fatalf("a denied program ended with %d, and printed %q", got.Code, got.stdout)
		}
	}
}

// hashingTakesTime runs programs that take several seconds to hash, and next to none to run.
func (s *suite) hashingTakesTime(t *testing.T) {
	box := s.fork(t)
	box.output(shell("cp /bin/true large; truncate -s 100M large"))
	command := shell("for i in $(seq 40); do ./large; done")
	command.Trace, command.WallTime = &process.Trace{Deny: []string{"no digest"}}, 200*time.Millisecond
	box.expectStatus(command, process.Timeout)
}

// ptraces reports whether a traced command is followed by the guest.
func (s *suite) ptraces(t *testing.T) bool {
	command := shell("grep TracerPid /proc/self/status | cut -f2")
	command.Trace = &process.Trace{}
	return s.fork(t).output(command) != "0"
}

// traceDebugger makes a debugger of a Python that links to ptrace in place of chroot.
func (s *suite) traceDebugger(t *testing.T) {
	const build = `import os, sys
with open("debugger", "wb") as out:
    out.write(open(sys.executable, "rb").read().replace(b"\0chroot\0", b"\0ptrace\0", 1))
os.chmod("debugger", 0o755)`
	const debug = `import ctypes, os, sys
ptrace = ctypes.CDLL(None).ptrace
if (pid := os.fork()) == 0:
    os._exit(ptrace(0, 0, 0, 0) & 1)
print(os.waitpid(pid, 0)[1], ptrace(16, int(sys.argv[1]), 0, 0))`
	task := tasks.Task{Files: []tasks.File{{Path: "build.py", Text: build}, {Path: "debug.py", Text: debug}}}
	who := commandAgent("sleep 99 & python3 build.py; ./debugger debug.py $!")
	row := s.rollout(t, task, who, "")
	who.Untraced = true
	equal(t, row.Stdout, s.rollout(t, task, who, "").Stdout)
	if s.runtime != "gvisor" { // where an old one has every process traced in any case
		equal(t, row.Stdout, "0 0\n")
		equal(t, row.Trace.Truncated, s.ptraces(t)) // the kernel's tracer is in no debugger's way
	}
}
