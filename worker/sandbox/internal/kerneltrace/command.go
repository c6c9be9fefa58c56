package kerneltrace

import (
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
)

// Command is the processes of one cgroup.
type Command struct {
	following      *Following
	cgroup, serial uint64
	firstChild     bool
	begun          time.Duration
	skipped        uint64 // the tracer's count when it began
	python         string

	// led says that its first process has been seen. That one's entry has no name
	// until the end: only the guest knows whether it came as a warm interpreter.
	led, ended bool
	entries    []*process.Entry
	live       map[uint32]*tracee // by process id, on the host
}

type tracee struct {
	*process.Entry
	// forked says that it still runs its parent's program.
	forked bool
}

func (c *Command) handle(e event) {
	kind, pid, ledger := e.field(eventKind), e.field(eventPID), &c.following.ledger
	if !c.led && c.firstChild {
		if c.led = kind == kindFork; c.led {
			c.add(e.field(eventValue), false, ledger.Add(0, nil, "", e.time()))
		}
		return
	} else if !c.led {
		c.led = true
		c.add(pid, false, ledger.Add(0, nil, "", c.begun))
	}
	p := c.live[pid]
	if p == nil { // the grader's, past the bounds, or a second thread that saw itself as the last
		return
	}
	switch kind {
	case kindFork:
		c.add(e.field(eventValue), true, ledger.Add(p.ID, p.Argv, p.Program, e.time()))
	case kindExit:
		p.Exit(e.exitCode(), e.time())
		delete(c.live, pid)
	case kindExec:
		ledger.Truncated = ledger.Truncated || e.field(eventFlags)&flagCut != 0
		if argv := ledger.SplitArgv(e.commandLine()); p.forked {
			ledger.Name(p.Entry, argv, e.program())
			p.forked = false
		} else {
			p.Finish(e.time())
			c.add(pid, false, ledger.Add(p.ID, argv, e.program(), e.time()))
		}
	}
}

func (c *Command) add(pid uint32, forked bool, entry *process.Entry) {
	if entry == nil {
		delete(c.live, pid)
		return
	}
	c.entries, c.live[pid] = append(c.entries, entry), &tracee{entry, forked}
}

// End says that the command has ended. If it began as a fork of the warm interpreter, python
// and argv name that. If it ended by itself, at says when, by CLOCK_MONOTONIC; otherwise it is zero.
func (c *Command) End(argv []string, python string, at time.Duration) {
	t := c.following.tracer
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drain()
	c.end(argv, python, at)
}

func (c *Command) end(argv []string, python string, at time.Duration) {
	ledger := &c.following.ledger
	if c.ended = true; !c.led && !c.firstChild && python != "" { // it has done nothing but wait
		c.add(0, false, ledger.Add(0, nil, "", c.begun))
		clear(c.live)
	}
	if len(c.entries) == 0 {
		return
	}
	if python != "" || c.firstChild {
		c.nameWarm(argv, python)
	} else { // it was the guest's own fork, on its way to the first program
		ledger.Refund()
		if c.entries = c.entries[1:]; len(c.entries) > 0 {
			c.entries[0].Parent = 0
		}
	}
	if at == 0 || c.lost() { // with an exit lost, any process would seem to be left
		return
	}
	for _, e := range c.entries {
		if e.Parent != 0 && e.Start <= at && (!e.Over || e.End > at) {
			e.Leave()
		}
	}
}

// nameWarm names the first process, and the forks that have run nothing else.
func (c *Command) nameWarm(argv []string, python string) {
	for _, e := range c.entries {
		if e.Program == "" && e.Argv == nil {
			c.following.ledger.Name(e, argv, python)
		}
	}
}

// lost reports whether some event may be missing.
func (c *Command) lost() bool {
	var a account
	t := c.following.tracer
	return t.closed || t.accounts.Lookup(&c.cgroup, &a) != nil || a.Lost != 0 || t.skipped() != c.skipped
}

func (c *Command) forget() {
	t := c.following.tracer
	if delete(t.commands, c.serial); !t.closed {
		_ = t.accounts.Delete(&c.cgroup)
	}
}
