package image

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/rollfarm/rollfarm/tasks"
)

// dockerfile builds the stages that its target needs, each once.
type dockerfile struct {
	*build
	source  tasks.Image
	escape  rune
	stages  []instructions.Stage
	globals variables
	// built holds nil for a stage that is under way.
	built   map[int]*stage
	context *stage
}

// variables is a shell.EnvGetter.
type variables map[string]string

func (v variables) Keys() []string { return slices.Collect(maps.Keys(v)) }

func (v variables) Get(name string) (string, bool) {
	value, ok := v[name]
	return value, ok
}

func (b *build) dockerfile(source tasks.Image) (*stage, error) {
	parsed, err := parser.Parse(strings.NewReader(source.Dockerfile))
	if err != nil {
		return nil, syntaxError(err)
	}
	stages, globals, err := instructions.Parse(parsed.AST, nil)
	if err != nil {
		return nil, syntaxError(err)
	} else if len(stages) == 0 {
		return nil, failf("Dockerfile: it has no FROM")
	}
	d := &dockerfile{build: b, source: source, escape: parsed.EscapeToken, stages: stages, globals: variables{}, built: map[int]*stage{}}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(d.globals, variables{side + "PLATFORM": platform.String(), side + "OS": platform.OS, side + "ARCH": platform.Architecture, side + "VARIANT": ""})
	}
	for _, arg := range globals {
		if err := d.declare(&arg, d.globals, func() variables { return d.globals }); err != nil {
			return nil, during(describe(&arg), err)
		}
	}
	for _, st := range stages {
		for _, c := range st.Commands {
			if reason := unsupported(c); reason != "" {
				return nil, during(describe(c), failf("%s", reason))
			}
		}
	}
	target := len(stages) - 1
	if source.Target != "" {
		var found bool
		if target, found = instructions.HasStage(stages, source.Target); !found {
			return nil, failf("Dockerfile: it has no stage %q to be the target", source.Target)
		}
	}
	return d.stage(target)
}

func syntaxError(err error) error {
	if located, ok := errors.AsType[*parser.ErrorLocation](err); ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
		line := max(1, located.Locations[0][0].Start.Line)
		return failf("Dockerfile:%d: %s", line, strings.TrimPrefix(err.Error(), fmt.Sprintf("dockerfile parse error on line %d: ", line)))
	}
	return failf("Dockerfile: %v", err)
}

func describe(c instructions.Command) string {
	return fmt.Sprintf("Dockerfile:%d (%s)", c.Location()[0].Start.Line, summarize(fmt.Sprint(c)))
}

// unsupported is asked before anything slow is begun.
func unsupported(c instructions.Command) string {
	switch c := c.(type) {
	case *instructions.OnbuildCommand:
		return "ONBUILD is not supported; write its instruction where it should run"
	case *instructions.AddCommand:
		if c.Checksum != "" || slices.ContainsFunc(c.SourcePaths, isRemote) {
			return noRemoteAdd
		}
	case *instructions.RunCommand:
		if instructions.GetNetwork(c) == instructions.NetworkHost {
			return "RUN --network=host is not supported; leave it out to use the build's proxy"
		}
	}
	return ""
}

// expander expands as a shell would. Raw leaves quotes as they are, for heredocs.
func (d *dockerfile) expander(known variables, raw bool) instructions.SingleWordExpander {
	lex := shell.NewLex(d.escape)
	lex.SkipProcessQuotes = raw
	return func(word string) (string, error) {
		expanded, _, err := lex.ProcessWord(word, known)
		if err != nil {
			return "", failf("%v", err)
		}
		return expanded, nil
	}
}

// declare gives each name of an ARG the job's value, its default, or the one from before FROM.
func (d *dockerfile) declare(c *instructions.ArgCommand, into variables, known func() variables) (err error) {
	for _, arg := range c.Args {
		if value, ok := d.source.Args[arg.Key]; ok {
			into[arg.Key] = value
		} else if arg.Value != nil {
			if into[arg.Key], err = d.expander(known(), false)(*arg.Value); err != nil {
				return err
			}
		} else if value, ok := d.globals[arg.Key]; ok {
			into[arg.Key] = value
		}
	}
	return nil
}

func (d *dockerfile) stage(index int) (st *stage, err error) {
	if st, begun := d.built[index]; st != nil {
		return st, nil
	} else if begun {
		return nil, failf("the stages depend on each other in a circle")
	}
	d.built[index] = nil
	text := d.stages[index]
	if st, err = d.from(index); err != nil {
		return nil, during(fmt.Sprintf("Dockerfile:%d (%s)", text.Location[0].Start.Line, summarize(text.SourceCode)), err)
	}
	for _, c := range text.Commands {
		if err = during(describe(c), d.follow(st, c)); err != nil {
			break
		}
	}
	d.built[index] = st
	return st, errors.Join(err, st.endSession())
}

func (d *dockerfile) from(index int) (*stage, error) {
	expand := d.expander(d.globals, false)
	name, errName := expand(d.stages[index].BaseName)
	wanted, errPlatform := expand(d.stages[index].Platform)
	if err := cmp.Or(errName, errPlatform); err != nil {
		return nil, err
	} else if name == "" {
		return nil, failf("the image's name is empty; give its ARG a value under `args`")
	} else if !slices.Contains([]string{"", "linux", "amd64", "x86_64", "linux/amd64", "linux/x86_64", "linux/amd64/v1"}, wanted) {
		return nil, failf("--platform=%s is not supported, only %s", wanted, platform)
	}
	base, err := d.named(name, d.stages[:index])
	if err != nil {
		return nil, err
	} else if len(base.triggers) > 0 {
		return nil, failf("the image has ONBUILD instructions, which are not supported")
	}
	st := d.newStage(base.config, base.stack...)
	st.base, st.shell, st.args = base.base, base.shell, maps.Clone(base.args)
	st.config.Env["PATH"] = cmp.Or(st.config.Env["PATH"], defaultPath)
	for name := range st.config.Env { // FROM sets each ENV anew
		delete(st.args, name)
	}
	return st, nil
}

// named returns one of the stages, or else an image.
func (d *dockerfile) named(name string, among []instructions.Stage) (*stage, error) {
	if index, ok := instructions.HasStage(among, name); ok {
		return d.stage(index)
	} else if name == "scratch" {
		return d.newStage(Config{}), nil
	}
	return d.open(tasks.Image{Ref: name})
}

// origin returns what a --from names: by default, the context.
func (d *dockerfile) origin(from string) (st *stage, err error) {
	if from, err = d.expander(d.globals, false)(from); err != nil {
		return nil, err
	}
	if index, err := strconv.Atoi(from); err == nil && index >= 0 && index < len(d.stages) {
		return d.stage(index)
	} else if err == nil {
		return nil, failf("there is no stage %d", index)
	} else if from != "" {
		return d.named(from, d.stages)
	}
	if d.context == nil {
		d.context, err = d.openContext()
	}
	return d.context, err
}

func (d *dockerfile) openContext() (*stage, error) {
	if d.source.Context == "" {
		return d.newStage(Config{}), nil
	}
	return d.open(tasks.Image{Dir: d.source.Context})
}

// variables are the stage's ENV and, over it, the ARGs that came later. So it is
// in BuildKit's dispatchArg, though its manual says that ENV always wins.
func (s *stage) variables() variables {
	known := variables(maps.Clone(s.config.Env))
	maps.Copy(known, s.args)
	return known
}

func (d *dockerfile) follow(st *stage, c instructions.Command) error {
	if arg, ok := c.(*instructions.ArgCommand); ok {
		return d.declare(arg, st.args, st.variables)
	}
	if c, ok := c.(instructions.SupportsSingleWordExpansion); ok {
		if err := c.Expand(d.expander(st.variables(), false)); err != nil {
			return failf("%v", err)
		}
	}
	if c, ok := c.(instructions.SupportsSingleWordExpansionRaw); ok {
		if err := c.ExpandRaw(d.expander(st.variables(), true)); err != nil {
			return err
		}
	}
	switch c := c.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			st.config.Env[pair.Key] = pair.Value
			delete(st.args, pair.Key)
		}
	case *instructions.UserCommand:
		st.config.User = c.User
	case *instructions.ShellCommand:
		st.shell = c.Shell
	case *instructions.WorkdirCommand:
		st.config.Workdir = st.absolute(c.Path)
		return st.makeWorkdir(st.config.Workdir, st.config.User)
	case *instructions.CopyCommand:
		return d.copy(st, c.From, copying{SourcesAndDest: c.SourcesAndDest, Chown: c.Chown, Chmod: c.Chmod})
	case *instructions.AddCommand:
		return d.copy(st, "", copying{SourcesAndDest: c.SourcesAndDest, Chown: c.Chown, Chmod: c.Chmod, Unpack: true})
	case *instructions.RunCommand:
		run, err := d.command(st, c)
		if err != nil {
			return err
		}
		return st.run(describe(c), run)
	}
	return nil // the rest tell an engine how to start or label a container
}
