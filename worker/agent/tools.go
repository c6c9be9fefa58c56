package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/model"
)

// maxArgument is within what Linux lets one argument of a program be.
const maxArgument = 100_000

// arguments are those of any tool.
type arguments struct {
	Command, Path, Content *string
	Offset, Limit          *json.Number
}

// tool is a shell script, so that it has the rights of the agent's user and no more.
type tool struct {
	model.Tool
	// command returns the script, its arguments and its input.
	command func(arguments) (argv []string, stdin string, err error)
}

func schema(required []string, properties ...[3]string) map[string]any {
	described := map[string]any{}
	for _, p := range properties {
		described[p[0]] = map[string]string{"type": p[1], "description": p[2]}
	}
	return map[string]any{"type": "object", "properties": described, "required": required}
}

var pathProperty = [3]string{"path", "string", "Absolute, or relative to the working directory."}

var tools = map[string]tool{
	tasks.ToolShell: {
		model.Tool{
			Name: tasks.ToolShell,
			Description: "Run a shell command and return its output. Each call starts a new shell in the working directory, " +
				"with no input. Files and background processes stay between calls.",
			Parameters: schema([]string{"command"}, [3]string{"command", "string", "The command to run."}),
		},
		func(a arguments) ([]string, string, error) {
			command, err := argument("command", a.Command)
			return []string{`command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1"`, command}, "", err
		},
	},
	tasks.ToolRead: {
		model.Tool{
			Name: tasks.ToolRead, Description: "Return the text of a file, or some of its lines.",
			Parameters: schema([]string{"path"}, pathProperty,
				[3]string{"offset", "integer", "The first line, counting from 1."}, [3]string{"limit", "integer", "The most lines to return."}),
		},
		func(a arguments) ([]string, string, error) {
			path, err := argument("path", a.Path)
			first, offsetErr := count("offset", a.Offset, 1)
			lines, limitErr := count("limit", a.Limit, 1<<30)
			return []string{`exec sed -n "$2,$3p;$3q" <"$1"`, path, strconv.Itoa(first), strconv.Itoa(first + lines - 1)}, "", cmp.Or(err, offsetErr, limitErr)
		},
	},
	tasks.ToolWrite: {
		model.Tool{
			Name: tasks.ToolWrite, Description: "Create or replace a file, and the folders above it.",
			Parameters: schema([]string{"path", "content"}, pathProperty, [3]string{"content", "string", "The whole text of the file."}),
		},
		func(a arguments) ([]string, string, error) {
			path, err := argument("path", a.Path)
			if a.Content == nil {
				return nil, "", cmp.Or(err, fmt.Errorf("%q is missing", "content"))
			}
			return []string{`case $1 in ?*/*) mkdir -p -- "${1%/*}" || exit; esac; cat >"$1" && echo Written.`, path}, *a.Content, err
		},
	},
}

func argument(name string, value *string) (string, error) {
	switch {
	case value == nil || strings.TrimSpace(*value) == "":
		return "", fmt.Errorf("%q is missing or empty", name)
	case len(*value) > maxArgument || strings.ContainsRune(*value, 0):
		return "", fmt.Errorf("%q has a NUL character or is longer than %d bytes", name, maxArgument)
	}
	return *value, nil
}

// count takes 0 for absent, as models do.
func count(name string, value *json.Number, absent int) (int, error) {
	if value == nil || *value == "0" {
		return absent, nil
	}
	n, err := strconv.Atoi(value.String())
	if err != nil || n < 1 || n > 1<<30 {
		return 0, fmt.Errorf("%q must be a whole number from 1", name)
	}
	return n, nil
}

// Toolbox runs a model's calls in its sandbox. They share the limits on time that a command would have.
type Toolbox struct {
	box   Sandbox
	model *tasks.Model
	names []string
	// base has what is left of those limits.
	base     process.Command
	cpuScale float64
}

// Toolbox is for a plan with Tools. cpuScale is the sandbox's.
func (p Plan) Toolbox(box Sandbox, m *tasks.Model, cpuScale float64) *Toolbox {
	return &Toolbox{box: box, model: m, names: p.Tools, base: *p.Command, cpuScale: max(1, cpuScale)}
}

// Tools implements model.Toolbox.
func (t *Toolbox) Tools() (described []model.Tool) {
	for _, name := range t.names {
		described = append(described, tools[name].Tool)
	}
	return described
}

// Call implements model.Toolbox.
func (t *Toolbox) Call(ctx context.Context, name, text string) (output string, limit process.Status, err error) {
	if !slices.Contains(t.names, name) {
		return fmt.Sprintf("Error: there is no tool %.100q. The tools are: %s.", name, strings.Join(t.names, ", ")), "", nil
	}
	var a arguments
	if err := json.Unmarshal([]byte(text), &a); err != nil {
		return fmt.Sprintf("Error: the arguments must be one JSON object, with the types that the tool describes. Nothing was run. You sent: %.200s", text), "", nil
	}
	argv, stdin, err := tools[name].command(a)
	if err != nil {
		return fmt.Sprintf("Error: the argument %v. Nothing was run.", err), "", nil
	}
	shown := excerpt.New(int(min(t.model.ToolOutput, 1<<30)))
	command := t.base
	command.Argv = slices.Concat([]string{"sh", "-c", argv[0], name}, argv[1:])
	command.Stdout, command.Stderr, command.KeepBackground = shown, shown, true
	command.WallTime = min(t.model.ToolTime, cmp.Or(t.base.WallTime, t.model.ToolTime))
	if stdin != "" {
		command.Stdin = strings.NewReader(stdin)
	}
	exit, err := t.box.Exec(ctx, command)
	if err != nil {
		return "", "", err
	}
	if exit.Status == process.Timeout && command.CPUTime == 0 {
		exit.Wall = max(exit.Wall, command.WallTime) // a starved command is stopped sooner than it counts
	}
	wallSpent, cpuSpent := spend(&t.base.WallTime, exit.Wall), spend(&t.base.CPUTime, time.Duration(float64(exit.CPU)/t.cpuScale))
	if wallSpent || cpuSpent {
		limit = process.Timeout
	}
	return withEnding(shown.String(), exit, command), limit, nil
}

// spend reports whether a limit, where zero is none, has run out.
func spend(left *time.Duration, used time.Duration) bool {
	if *left == 0 {
		return false
	}
	*left -= used
	return *left <= 0
}

func withEnding(output string, exit process.Exit, command process.Command) string {
	var note string
	switch {
	case exit.Status == process.Timeout:
		note = "[stopped: out of time]"
	case exit.Status == process.OutputLimit:
		note = fmt.Sprintf("[stopped: more than %d bytes of output]", command.Output)
	case exit.Status != process.Exited:
		note = fmt.Sprintf("[exit status %d: %s]", exit.Code, exit.Status)
	case exit.Code != 0:
		note = fmt.Sprintf("[exit status %d]", exit.Code)
	case output == "":
		note = "[no output]"
	}
	if note != "" && output != "" && !strings.HasSuffix(output, "\n") {
		output += "\n"
	}
	return output + note
}

// Close ends what the calls left running, as the end of a command would.
func (t *Toolbox) Close(ctx context.Context) error {
	if t.base.KeepBackground {
		return nil
	}
	_, err := t.box.Exec(ctx, process.Command{Argv: []string{"sh", "-c", "kill -9 -1"}, User: t.base.User, WallTime: 10 * time.Second, Output: 4 << 10})
	return err
}
