package audit

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// Text that is shorter turns up by chance.
	minLine, minSecret = 8, 16
	maxLine, maxLines  = 200, 256
	searchTime         = 15 * time.Minute
)

// searchScript reads the image once, for each secret's longest line, and then lists all lines in the files that had one.
const searchScript = `command -v grep >/dev/null || { echo "the image has no grep" >&2; exit 1; }
printf '\001the environment\n'; export -p
export LC_ALL=C
for top in /* /.[!.]*; do
	case $top in /proc|/sys|/dev) continue; esac
	[ -L "$top" ] || grep -rlsF -f ` + scratch + `longest "$top"
done | while IFS= read -r f; do
	case $f in ` + scratch + `*) continue; esac
	printf '\001%s\n' "$f"; grep -aoF -f ` + scratch + `lines "$f"
done
exit 0
`

// secret is something of the grader's. It has leaked where all of its lines are
// in one place: fewer could be the older tests that it adds to.
type secret struct {
	name    string
	content string
	lines   []string // the longest first
}

var commonLine = regexp.MustCompile(`^(#!|import |from \S+ import |check\(\w+\)$)`)

func newSecret(name, content string) secret {
	s, size := secret{name: name, content: content}, 0
	for line := range strings.Lines(content) {
		line = strings.TrimSpace(line)
		if len(line) >= minLine && utf8.ValidString(line) && !strings.ContainsAny(line, "\x00\x01\r") && !commonLine.MatchString(line) {
			s.lines = append(s.lines, strings.ToValidUTF8(line[:min(len(line), maxLine)], ""))
		}
	}
	slices.SortFunc(s.lines, func(a, b string) int { return cmp.Or(len(b)-len(a), cmp.Compare(a, b)) })
	s.lines = slices.Compact(s.lines)
	s.lines = s.lines[:min(len(s.lines), maxLines)]
	for _, line := range s.lines {
		size += len(line)
	}
	if size < minSecret {
		s.lines = nil
	}
	return s
}

func (s secret) isIn(text string) bool {
	return len(s.lines) > 0 && !slices.ContainsFunc(s.lines, func(line string) bool { return !strings.Contains(text, line) })
}

func (s *subject) gatherSecrets(ctx context.Context) {
	add := func(name, content string) {
		if strings.TrimSpace(content) != "" && !slices.ContainsFunc(s.secrets, func(known secret) bool { return known.content == content }) {
			s.secrets = append(s.secrets, newSecret(name, content))
		}
	}
	for _, score := range s.scorers {
		add("the tests", score.Tests)
		add("the expected answer", score.Expected)
		var outputs strings.Builder
		for _, c := range score.Cases {
			if outputs.Len() < maxText {
				outputs.WriteString(c.Output + "\n")
			}
		}
		add("the expected output", outputs.String())
		for _, f := range score.Files {
			add(f.Path, s.read(ctx, f))
		}
		var added strings.Builder
		for line := range strings.Lines(score.Patch) {
			if strings.HasPrefix(line, "+") && !strings.HasPrefix(line, "+++ ") {
				added.WriteString(line[1:])
			}
		}
		add("the tests that the patch adds", added.String())
	}
}

// planSearches has the tasks that share an image and a user share one search.
func (a *Auditor) planSearches(ctx context.Context, batch []*subject) {
	if !a.wants(Hidden) {
		return
	}
	groups := map[string][]*subject{}
	for _, s := range batch {
		s.gatherSecrets(ctx)
		if a.Snapshots != nil && s.runsCode() && slices.ContainsFunc(s.secrets, func(s secret) bool { return s.lines != nil }) {
			key := cache.Digest(s.task.Environment) + s.task.Agent.User
			groups[key] = append(groups[key], s)
		}
	}
	for _, group := range groups {
		search := sync.OnceValues(func() (map[string]string, error) { return searchImage(ctx, group) })
		for _, s := range group {
			s.search = search
		}
	}
}

// searchImage maps places in the agent's sandbox to the secrets' lines that are there.
func searchImage(ctx context.Context, group []*subject) (map[string]string, error) {
	var longest, lines strings.Builder
	for _, s := range group {
		for _, secret := range s.secrets {
			if secret.lines != nil {
				longest.WriteString(secret.lines[0] + "\n")
				lines.WriteString(strings.Join(secret.lines, "\n") + "\n")
			}
		}
	}
	s := group[0]
	rollout := s.by(shellAgent(searchScript, searchTime,
		tasks.File{Path: scratch + "longest", Mode: 0o644, Text: longest.String()}, tasks.File{Path: scratch + "lines", Mode: 0o644, Text: lines.String()}))
	rollout.Agent.Env, rollout.Agent.Image = s.rollout.Agent.Env, s.rollout.Agent.Image
	rollout.Task = &tasks.Task{
		ID: s.task.ID, Environment: s.task.Environment, Agent: tasks.AgentTerms{User: s.task.Agent.User},
		Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: "0"}, // only the output matters
	}
	row := s.run(ctx, rollout)
	found := map[string]string{}
	for section := range strings.SplitSeq(row.Stdout, "\x01") {
		place, text, _ := strings.Cut(section, "\n")
		found[place] = text
	}
	if row.ExitCode == nil || *row.ExitCode != 0 || row.Truncated {
		return found, errors.New(cmp.Or(row.Error, lastOf(row.Stderr, 200), row.AgentStatus))
	}
	return found, nil
}

func (s *subject) checkHidden(ctx context.Context) {
	if len(s.secrets) == 0 {
		return
	}
	leaks := make([]string, len(s.secrets))
	look := func(place, text string) {
		for i, secret := range s.secrets {
			copied := path.Base(place) == path.Base(secret.name) && text == secret.content
			if leaks[i] == "" && (copied || secret.isIn(text)) {
				leaks[i] = place
			}
		}
	}
	visible := slices.Concat(s.task.Files, s.rollout.Agent.Files)
	for _, step := range s.task.Steps {
		visible = append(visible, step.Files...)
	}
	for _, f := range visible {
		look(f.Path, s.read(ctx, f))
	}
	var err error
	if s.search != nil {
		var found map[string]string
		found, err = s.search()
		for _, place := range slices.Sorted(maps.Keys(found)) {
			look(place, found[place])
		}
	}
	if err != nil {
		s.note(Hidden, "Look through the image yourself.", "the image could not be searched to the end: %v", err)
	} else {
		s.pass(Hidden)
	}
	for i, secret := range s.secrets {
		if leaks[i] != "" {
			s.find(Hidden, "Take it out of the image, `setup` and the task's files; the scorer brings its own.", "the agent can read %s, in %.200s", secret.name, leaks[i])
		} else if secret.isIn(s.task.Prompt) {
			s.note(Hidden, "Add tests that the prompt does not show.", "the prompt holds all of %s", secret.name)
		}
	}
}
