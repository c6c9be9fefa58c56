package image

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	stepWallTime = 2 * time.Hour
	networkTries = 3
	logTail      = 4 << 10
)

// kernelDirs are mounted over in a sandbox, so what an image has there neither goes into a fork nor changes in one.
var kernelDirs = []string{"/dev", "/proc", "/sys"}

// buildLimits are generous, and the same for most environments, so that their builds share a snapshot.
func buildLimits(least tasks.Limits) tasks.Limits {
	limits := tasks.DefaultLimits()
	limits.CPUs = float64(min(runtime.NumCPU(), 8))
	limits.Memory = max(least.Memory, 4<<30)
	limits.Disk = max(least.Disk, 32<<30)
	limits.Processes = max(least.Processes, 4096)
	return limits
}

// command is all that a RUN depends on, besides the files.
type command struct {
	Argv      []string
	Env       map[string]string
	Dir, User string
	Offline   bool
	Mounts    []mount
}

// mount is a path that has other content while a command runs, and keeps none of it.
type mount struct {
	Target string
	// Source identifies the content.
	Source  any
	content func() (*node, error)
}

// session is a fork of a stage's base, in which its commands run one after another.
type session struct {
	snapshot sandbox.Snapshot
	box      sandbox.Sandbox
	proxyEnv map[string]string
	stop     func()
	// base is the snapshot's files, and laid counts the layers that the fork has by now.
	base *node
	laid int
}

// run adds the layer that a command leaves.
func (s *stage) run(label string, c command) error {
	var changes *os.File
	err := s.stepThrough(s.shared, c, func(root *node) (err error) {
		if changes, err = s.persevere(label, root, c); err != nil {
			return s.blame(err)
		}
		return s.takeChanges(root, changes, c.Mounts)
	})
	if changes == nil {
		return err
	}
	s.session.laid = len(s.stack)
	if c.Offline || len(c.Mounts) > 0 || err != nil || s.stack[len(s.stack)-1].fetched {
		err = errors.Join(err, s.endSession()) // the fork differs from the stage
	}
	return errors.Join(err, changes.Close())
}

// networkFault is how common tools report a fault that may pass.
var networkFault = regexp.MustCompile(`(?i)bad gateway|service unavailable|gateway time-?out|too many requests|(response|error:?) 50[234]\b|connection reset|timed out`)

// persevere runs a command again, on a new fork, while it seems to fail of the network.
// Leaving that to rollouts would run it for each of them where there is no network at all.
func (s *stage) persevere(label string, root *node, c command) (*os.File, error) {
	s.Host.Notice("building: " + label)
	for try := 1; ; try++ {
		changes, err := s.execute(root, c)
		failure, ok := errors.AsType[*sandbox.BuildError](err)
		if !ok || try == networkTries || s.Network == nil || c.Offline || !networkFault.MatchString(failure.Reason) {
			return changes, err
		}
		s.Host.Notice("the network seems to have failed; trying again: " + label)
		if err := s.endSession(); err != nil {
			return nil, err
		}
		select {
		case <-time.After(time.Duration(try*try) * time.Second):
		case <-s.ctx.Done():
			return nil, s.ctx.Err()
		}
	}
}

// execute returns all that differs from the snapshot once the command has run.
func (s *stage) execute(root *node, c command) (*os.File, error) {
	if err := s.catchUp(c.Offline); err != nil {
		return nil, err
	}
	if err := s.layMounts(root, c); err != nil {
		return nil, err
	}
	env := map[string]string{"PATH": defaultPath}
	maps.Copy(env, c.Env)
	maps.Copy(env, s.session.proxyEnv)
	log := &tail{}
	exit, err := s.session.box.Exec(s.ctx, process.Command{
		Argv: c.Argv, Env: env, Dir: c.Dir, User: c.User, Stdout: log, Stderr: log, WallTime: stepWallTime,
	})
	switch {
	case err != nil:
		return nil, err
	case exit.Status != process.Exited:
		return nil, failf("ended with %s%s", exit.Status, log)
	case exit.Code != 0:
		return nil, failf("exit status %d%s", exit.Code, log)
	}
	return s.spool(func(w io.Writer) error { return s.session.box.Changes(s.ctx, []string{"/"}, s.limits.Disk, w) })
}

// blame tells what the command caused from what the host did.
func (s *stage) blame(err error) error {
	if errors.Is(err, process.ErrRefused) || errors.Is(err, process.ErrTooLarge) {
		err = failf("%v", err)
	}
	return cmp.Or(s.ctx.Err(), s.Host.DiskFull(), err)
}

// catchUp sees that there is a fork with the stage's files.
func (s *stage) catchUp(offline bool) error {
	if offline {
		if err := s.endSession(); err != nil {
			return err
		}
	}
	if s.session == nil {
		if err := s.startSession(offline); err != nil {
			return err
		}
	}
	if s.session.laid == len(s.stack) {
		return nil
	}
	has := s.session.base.clone()
	if err := s.stack[s.base:s.session.laid].layOver(has); err != nil {
		return err
	}
	wanted := has.clone()
	if err := s.stack[s.session.laid:].layOver(wanted); err != nil {
		return err
	}
	for _, dir := range kernelDirs {
		delete(has.children, dir[1:])
		delete(wanted.children, dir[1:])
	}
	return s.lay(has, wanted)
}

// lay turns the fork's files from before into after.
func (s *stage) lay(before, after *node) error {
	diff, fill := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		fill.CloseWithError(writeDiff(s.ctx, fill, before, after))
	}()
	err := s.session.box.Put(s.ctx, diff)
	_ = diff.Close()
	<-written
	return err
}

func (s *stage) startSession(offline bool) (err error) {
	if s.runtime == nil {
		return errors.New("this store of images has no runtime to run commands on")
	}
	n := &session{base: newDir(owner{}), laid: s.base}
	s.session = n
	base := s.stack[:s.base]
	if err := base.layOver(n.base); err != nil {
		return err
	}
	// With this PATH no Python is warmed: builds do not use it, and may replace it.
	spec := sandbox.Spec{Root: base, Workdir: "/", Env: map[string]string{"PATH": "/nonexistent"}, Limits: s.limits}
	snapshot, err := s.runtime.Snapshot(s.ctx, spec)
	if err != nil {
		return err
	}
	n.snapshot = snapshot
	box, err := snapshot.Fork(s.ctx, sandbox.ForkOptions{})
	if err != nil {
		return err
	}
	if n.box = box; s.Network == nil || offline {
		return nil
	}
	env, stop, err := s.Network(s.ctx, box)
	if err != nil {
		return fmt.Errorf("give the build its network: %w", err)
	}
	n.proxyEnv, n.stop = env, stop
	return nil
}

func (s *stage) endSession() (err error) {
	n := s.session
	if s.session = nil; n == nil {
		return nil
	}
	if n.stop != nil {
		n.stop()
	}
	if n.box != nil {
		err = n.box.Destroy()
	}
	if n.snapshot != nil {
		err = errors.Join(err, n.snapshot.Close())
	}
	return err
}

// layMounts gives the fork the command's directory and the content of its mounts.
func (s *stage) layMounts(root *node, c command) error {
	if len(c.Mounts) == 0 && root.find(c.Dir).isDir() {
		return nil
	}
	mounted := root.clone()
	if _, err := mounted.makeDirs(c.Dir, owner{}); err != nil {
		return err
	}
	for _, m := range c.Mounts {
		content, err := m.content()
		if err == nil {
			err = mounted.put(m.Target, content.clone())
		}
		if err != nil {
			return err
		}
	}
	return s.lay(root, mounted)
}

// takeChanges makes root the fork's files, apart from what is not the image's to keep.
func (s *stage) takeChanges(root *node, changes *os.File, mounts []mount) error {
	after := s.session.base.clone()
	if err := after.apply(changes); err != nil {
		return err
	}
	untouched := slices.Clone(kernelDirs)
	for _, m := range mounts {
		untouched = append(untouched, m.Target)
	}
	for _, name := range untouched {
		folder, base := path.Split(name)
		dir, old := after.find(folder), root.find(folder).child(base)
		if dir.isDir() && old != nil {
			dir.children[base] = old
		} else if dir.isDir() {
			delete(dir.children, base)
		}
	}
	for _, m := range mounts {
		dropStubs(root, after, path.Dir(m.Target))
	}
	root.children = after.children
	return nil
}

// dropStubs removes the empty directories that were made only to hold a mount. Being root's, they would lock a user out.
func dropStubs(before, after *node, name string) {
	for ; before.find(name) == nil; name = path.Dir(name) {
		parent, base := after.find(path.Dir(name)), path.Base(name)
		if stub := parent.child(base); !stub.isDir() || len(stub.children) > 0 {
			return
		}
		delete(parent.children, base)
	}
}

// tail keeps the end of a command's output.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p[max(0, len(p)-logTail):]...)
	t.text = t.text[max(0, len(t.text)-logTail):]
	return len(p), nil
}

func (t *tail) String() string {
	return strings.TrimRight("\n"+strings.ToValidUTF8(string(t.text), "\uFFFD"), " \r\n")
}
