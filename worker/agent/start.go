package agent

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/complaint"
	"github.com/rollfarm/rollfarm/tasks"
)

// An agent can print any complaint and exit with any status. So those only name a
// suspect, and a probe in a sandbox where no agent has been says whether it is to blame.

// These succeed if their argument cannot be run or imported.
const (
	lacksProgram = `lacks() {
	path=$(command -v -- "$1") || return 0
	case $path in */*) ;; *) return 1;; esac
	test -f "$path" -a -x "$path" || return 0
	IFS= read -r line <"$path"
	case $line in '#!'*) set -f; set -- ${line#??}; lacks "$1" || { test "${1##*/}" = env -a -n "${2##-*}" && lacks "$2"; };;
	*) ldd "$path" 2>&1 | grep -q 'not found';; esac
}; lacks "$1"`
	lacksScript = `test ! -r "$1"`
	badSyntax   = `! sh -n -c "$1"`
	lacksModule = `"$(command -v python3 || command -v python)" -c 'import importlib.util, sys
sys.exit(importlib.util.find_spec(sys.argv[1].split(".")[0]) is not None)' "$1"`
)

var comment = regexp.MustCompile(`(?m)(?:^|\s)#.*`)

// firstProgram finds the program that a command line starts with, if that is spelled out.
var firstProgram = regexp.MustCompile(`^\s*(?:(?:\w+=[^\s"'$()]*|exec)\s+)*([\w./+-]+)(?:$|[\s;|&<>])`)

// Suspect is a reason why a command may never have started.
type Suspect struct {
	reason string
	// probe is a shell script and its argument, or nil where only the command's user and variables are in doubt.
	probe []string
	// certain says that nothing is left to probe.
	certain bool
}

// SuspectOf returns nil for a command that has shown that it started.
// idle says that it left no work to grade.
func SuspectOf(who *tasks.Agent, exitCode int, stderr string, idle bool) *Suspect {
	c := complaint.Read(stderr, exitCode)
	ours := idle && c.Name != "" && (namedBy(who, c.Name) || who.Image != nil && strings.HasPrefix(c.In, "/agent/"))
	unrunnable := exitCode == 126 || exitCode == 127
	switch {
	case ours && c.Kind == complaint.TooLong && unrunnable:
		return &Suspect{reason: c.Line + "; Linux allows 128 KiB, so pass long text as a file or on standard input", certain: true}
	case ours && c.Kind == complaint.NoProgram && strings.Contains(c.Line, "open "):
		return &Suspect{reason: c.Line, probe: []string{lacksScript, c.Name}}
	case ours && c.Kind == complaint.NoProgram:
		return &Suspect{reason: c.Line, probe: []string{lacksProgram, c.Name}}
	case ours && c.Kind == complaint.NoModule && exitCode != 0:
		return &Suspect{reason: c.Line, probe: []string{lacksModule, c.Name}}
	case c.Kind == complaint.BadSyntax && c.In == "" && len(who.Command) <= process.MaxArgument:
		return &Suspect{reason: c.Line, probe: []string{badSyntax, who.Command}}
	case !unrunnable:
		return nil
	}
	if m := firstProgram.FindStringSubmatch(who.Command); m != nil {
		return &Suspect{reason: m[1] + " does not exist or cannot be run", probe: []string{lacksProgram, m[1]}}
	}
	return &Suspect{}
}

// namedBy reports whether a word of the agent's command, variables or files is name, or ends in its path.
func namedBy(who *tasks.Agent, name string) bool {
	texts := []string{who.Command}
	for _, value := range who.Env {
		texts = append(texts, value)
	}
	for _, f := range who.Files {
		texts = append(texts, comment.ReplaceAllString(f.Text, ""))
	}
	name = strings.TrimPrefix(name, "./")
	separates := func(r rune) bool { return r <= ' ' || strings.ContainsRune(";&|()<>\"'`,", r) }
	return slices.ContainsFunc(texts, func(text string) bool {
		return slices.ContainsFunc(strings.FieldsFunc(text, separates), func(word string) bool {
			word = strings.TrimPrefix(word, "./")
			return word == name || strings.HasSuffix(name, "/"+word) || strings.HasPrefix(word, name+".")
		})
	})
}

// Confirm returns why the plan's command cannot start, or "". box must be as the agent found its own.
func (s *Suspect) Confirm(ctx context.Context, box Sandbox, plan Plan) (reason string, err error) {
	if s.certain {
		return s.reason, nil
	}
	probe := []string{"sh", "-c", "exit 1"}
	if s.probe != nil {
		probe = []string{"sh", "-c", "(" + s.probe[0] + ") 2>/dev/null || exit 1", "probe", s.probe[1]}
	}
	var stderr strings.Builder
	exit, err := box.Exec(ctx, process.Command{
		Argv: probe, Env: plan.Command.Env, User: plan.Command.User, Stderr: &stderr, WallTime: time.Minute, Output: 4 << 10,
	})
	switch {
	case err != nil:
		return "", fmt.Errorf("probe for the agent's command: %v", err)
	case exit.Status != process.Exited:
		return "", nil
	case exit.Code == 0:
		return s.reason, nil
	case exit.Code == 126 || exit.Code == 127: // not even a shell starts with that user and those variables
		return strings.TrimPrefix(strings.TrimSpace(stderr.String()), "rollfarm: "), nil
	}
	return "", nil
}
