package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// warmUp starts the interpreter that all sandboxes fork, in the view that is our root. If the imports
// leave something that one fork could change for the rest, each sandbox starts its own, as in a microVM.
func (t *template) warmUp(a *agent, bare *bareStart) (ready wire.Ready, err error) {
	ready = a.ready()
	var shared sharedStateError
	t.python, err = spawnPython(newTracer(t.processes), a.environ(a.user, nil), a.env, bare)
	if errors.As(err, &shared) {
		ready.Python, ready.SharedState = true, string(shared)
		t.pythonRecipe, err = newPythonRecipe(a.env)
		return ready, err
	}
	if err != nil || t.python == nil {
		return ready, err
	}
	// Its forks can reach this view through /proc/self/exe.
	if err := freeze("/"); err != nil {
		err = fmt.Errorf("a process that a preloaded module started keeps a file open for writing: %w", err)
		return ready, environmentError{err}
	}
	t.config.Python, ready.Python, ready.Bytecode = t.python.path, true, t.python.bytecode
	go func() {
		// Later sandboxes would differ from the earlier ones; the host starts a new template.
		<-t.python.ended
		fmt.Fprintln(os.Stderr, errPythonGone)
		os.Exit(1)
	}()
	return ready, nil
}

// newPythonRecipe puts env in a file, as its programs are too long for a sandboxConfig.
func newPythonRecipe(env wire.Environment) (*os.File, error) {
	fd, err := unix.MemfdCreate("python-recipe", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a file in memory: %w", err)
	}
	if len(env.Bytecode) == 0 {
		env.Bytecode = nil // no sandbox is asked for it
	}
	recipe := os.NewFile(uintptr(fd), "python-recipe")
	return recipe, json.NewEncoder(recipe).Encode(env)
}

// startOwnPython starts an interpreter for this sandbox alone. Like a shared one, it stands outside the limits.
func (a *agent) startOwnPython(recipe *os.File) error {
	var env wire.Environment
	// Other sandboxes hold the same open file, so its offset is of no use.
	err := json.NewDecoder(io.NewSectionReader(recipe, 0, math.MaxInt64)).Decode(&env)
	if err = errors.Join(err, recipe.Close()); err != nil {
		return err
	}
	starter, err := newThread(func() error { return boundCapabilities(a.capabilities()) })
	if err != nil {
		return err
	}
	starter.do(func() { a.python, err = spawnPython(a.tracer, a.environ(a.user, nil), env, nil) })
	return err
}
