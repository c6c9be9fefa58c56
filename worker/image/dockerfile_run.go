package image

import (
	"cmp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// scriptPath holds a heredoc that names its own interpreter, while it runs.
const scriptPath = "/.rollfarm-script"

// command turns a RUN into what a sandbox runs.
func (d *dockerfile) command(st *stage, c *instructions.RunCommand) (command, error) {
	run := command{
		Argv: c.CmdLine, Env: st.variables(), Dir: cmp.Or(st.config.Workdir, "/"), User: st.config.User,
		Offline: instructions.GetNetwork(c) == instructions.NetworkNone,
	}
	if len(run.Argv) == 0 {
		return run, failf("it names no command")
	}
	for _, m := range instructions.GetMounts(c) {
		mounted, err := d.mount(st, m)
		if err != nil {
			return run, err
		}
		run.Mounts = append(run.Mounts, mounted)
	}
	if !c.PrependShell {
		return run, nil
	}
	text := strings.Join(c.CmdLine, " ")
	if len(c.Files) > 0 && parser.MustParseHeredoc(text) != nil { // the heredoc is the whole command
		if text = c.Files[0].Data; c.Files[0].Chomp {
			text = parser.ChompHeredocContent(text)
		}
		if strings.HasPrefix(text, "#!") {
			run.Argv = []string{scriptPath}
			run.Mounts = append(run.Mounts, mount{scriptPath, text, func() (*node, error) { return newFile(0o755, []byte(text)), nil }})
			return run, nil
		}
	} else {
		for _, heredoc := range c.Files {
			text += "\n" + heredoc.Data + heredoc.Name
		}
	}
	run.Argv = append(slices.Clone(st.shell), text)
	return run, nil
}

func (d *dockerfile) mount(st *stage, m *instructions.Mount) (mount, error) {
	target := st.absolute(m.Target)
	switch {
	case m.Type == instructions.MountTypeSecret || m.Type == instructions.MountTypeSSH:
		return mount{}, failf("RUN --mount=type=%s is not supported: builds get no secrets", m.Type)
	case target == "/":
		return mount{}, failf("a mount needs a target other than /")
	case m.Type != instructions.MountTypeBind && m.From == "": // a cache starts empty every time
		empty := newDir(owner{})
		empty.mode = 0o1777
		return mount{target, "empty", func() (*node, error) { return empty, nil }}, nil
	}
	origin, err := d.origin(m.From)
	if err != nil {
		return mount{}, err
	}
	return mount{target, []string{origin.stack.Digest(), m.Source}, func() (*node, error) {
		root, err := origin.tree()
		if found := root.find(m.Source); err != nil || found != nil {
			return found, err
		}
		return nil, failf("the mount's source %s is not found", m.Source)
	}}, nil
}
