package image

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/user"

	"github.com/rollfarm/rollfarm/tasks"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// stage is an image being built.
type stage struct {
	*build
	stack  stack
	config Config
	shell  []string
	args   map[string]string
	// triggers are the ONBUILD instructions of the image that it starts from.
	triggers []string

	// base counts the layers that came from outside. Builds that start alike share their snapshot.
	base int
	// root indexes the first indexed layers.
	root    *node
	indexed int
	session *session
}

func (b *build) newStage(config Config, layers ...layer) *stage {
	env := map[string]string{}
	maps.Copy(env, config.Env)
	config.Env = env
	return &stage{
		build: b, stack: slices.Clone(layers), config: config, shell: []string{"/bin/sh", "-c"},
		args: map[string]string{}, base: len(layers), root: newDir(owner{}),
	}
}

// tree returns the stage's files, which the caller must not change.
func (s *stage) tree() (*node, error) {
	err := s.stack[s.indexed:].layOver(s.root)
	s.indexed = len(s.stack)
	return s.root, err
}

// check finds a damaged layer now, where the failure can be explained.
func (s *stage) check() error {
	_, err := s.tree()
	return err
}

// step adds a layer, which depends on inputs and the content of those below.
// Unless it is cached, change turns a copy of the stage's files into the result.
func (s *stage) step(inputs any, change func(root *node) error) error {
	return s.stepThrough(s.cached, inputs, change)
}

// stepThrough is step, with obtain in the place of cached.
func (s *stage) stepThrough(obtain func(string, func(io.Writer) error) (layer, error), inputs any, change func(root *node) error) error {
	added, err := obtain(layerName(s.stack.Digest(), inputs), func(tar io.Writer) error {
		before, err := s.tree()
		if err != nil {
			return err
		}
		after := before.clone()
		if err := change(after); err != nil {
			return err
		}
		return writeDiff(s.ctx, tar, before, after)
	})
	if err == nil {
		s.stack = append(s.stack, added)
	}
	return err
}

// makeWorkdir makes a missing directory, for the user.
func (s *stage) makeWorkdir(dir, name string) error {
	return s.step([]string{"workdir", dir, name}, func(root *node) error {
		if root.find(dir).isDir() {
			return nil
		}
		who, err := lookUpOwner(root, name)
		if err == nil {
			_, err = root.makeDirs(dir, who)
		}
		return err
	})
}

// setUp runs an environment's setup, each command a step.
func (s *stage) setUp(env tasks.Environment) (err error) {
	defer func() { err = errors.Join(err, s.endSession()) }()
	config := s.config.For(env)
	root, err := s.tree()
	if err != nil {
		return err
	}
	missing := !root.find(config.Workdir).isDir()
	for i, text := range env.Setup {
		label := fmt.Sprintf("setup[%d] (%s)", i, summarize(text))
		if err := s.run(label, command{Argv: []string{"/bin/sh", "-c", text}, Env: config.Env, Dir: config.Workdir}); err != nil {
			return during(label, err)
		}
	}
	if !missing || config.User == "" {
		return nil
	}
	// Without setup the workdir would have been made for the user, who may exist only now.
	return during("setup", s.step([]string{"own", config.Workdir, config.User}, func(root *node) error {
		who, err := lookUpOwner(root, config.User)
		if dir := root.find(config.Workdir); dir.isDir() && dir.owner == (owner{}) {
			dir.owner = who
		}
		return err
	}))
}

// lookUpOwner takes a name or uid, then maybe ":group". A bare uid is the group too.
func lookUpOwner(root *node, spec string) (owner, error) {
	if id, err := strconv.ParseUint(spec, 10, 31); err == nil || spec == "" {
		return owner{int(id), int(id)}, nil
	}
	passwd, errPasswd := root.find("/etc/passwd").head(4 << 20)
	group, errGroup := root.find("/etc/group").head(4 << 20)
	if err := errors.Join(errPasswd, errGroup); err != nil {
		return owner{}, err
	}
	found, err := user.GetExecUser(spec, nil, bytes.NewReader(append(passwd, "\nroot:x:0:0:::\n"...)), bytes.NewReader(append(group, "\nroot:x:0:\n"...)))
	if err != nil {
		return owner{}, failf("the image has no user %q: %v", spec, err)
	}
	return owner{found.Uid, found.Gid}, nil
}

// absolute resolves a path from the stage's workdir.
func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(cmp.Or(s.config.Workdir, "/"), name)
}

// summarize shortens a command to one line.
func summarize(text string) string {
	line := []rune(strings.Join(strings.Fields(text), " "))
	if len(line) > 80 {
		return string(line[:79]) + "…"
	}
	return string(line)
}
