package kerneltrace

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/rollfarm/rollfarm/internal/process"
)

// Following is the trace of one sandbox.
type Following struct {
	tracer   *Tracer
	ledger   process.Ledger
	commands []*Command
	// sole is the command of FollowFirstChild.
	sole *Command
}

// Follow starts the trace of a sandbox whose commands each have a cgroup.
func (t *Tracer) Follow() *Following { return &Following{tracer: t} }

// FollowFirstChild follows the first process that is forked by a process in the
// cgroup, and all that it starts, for as long as they stay in that very cgroup.
// The id is the inode number of its v2 folder, and python is that process's
// Run.Program. Call it before the fork, and ask for the Report once the command has ended.
func (t *Tracer) FollowFirstChild(cgroup uint64, python string) (*Following, error) {
	f := t.Follow()
	c, err := f.Command(cgroup, true)
	if err != nil {
		return nil, err
	}
	f.sole, c.python = c, python
	return f, nil
}

// Command follows what will run in a cgroup: all of it, or as process.Trace.FirstChild says.
func (f *Following) Command(cgroup uint64, firstChild bool) (*Command, error) {
	t := f.tracer
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return nil, errors.New("the tracer is closed")
	}
	t.serial++
	c := &Command{following: f, cgroup: cgroup, serial: t.serial, firstChild: firstChild, begun: now(), skipped: t.skipped(), live: map[uint32]*tracee{}}
	if err := t.accounts.Update(&c.cgroup, &account{Serial: c.serial}, ebpf.UpdateNoExist); err != nil {
		return nil, fmt.Errorf("follow cgroup %d: %w", cgroup, err)
	}
	t.commands[c.serial], f.commands = c, append(f.commands, c)
	return c, nil
}

// Report returns what is new of the commands that have ended.
func (f *Following) Report() *process.Report {
	t := f.tracer
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drain()
	report := &process.Report{Now: now()}
	if f.sole != nil && !f.sole.ended {
		f.sole.end(nil, f.sole.python, report.Now)
	}
	f.commands = slices.DeleteFunc(f.commands, func(c *Command) bool {
		if !c.ended {
			return false
		}
		f.ledger.Truncated = c.lost() || f.ledger.Truncated
		if report.AddNews(c.entries); len(c.live) > 0 {
			return false
		}
		c.forget()
		return true
	})
	report.Truncated = f.ledger.Truncated
	return report
}

// Close stops following. Its cgroups can then be followed anew.
func (f *Following) Close() {
	f.tracer.mu.Lock()
	defer f.tracer.mu.Unlock()
	for _, c := range f.commands {
		c.forget()
	}
	f.commands = nil
}
