package scoring

import (
	"path"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
)

const maxHops = 40 // as in Linux

// screenLinks drops the agent's links that may lead to the grader's files, and returns the rest.
func (l *layout) screenLinks(changes *layer.Changes, drop func(name, why string)) (kept []string) {
	dirs := map[string]bool{}
	entries := changes.Entries()
	for _, e := range entries {
		dirs[e.Path] = e.Kind == layer.Dir
		for _, parent := range layer.Parents(e.Path) {
			if dirs[parent] {
				break
			}
			dirs[parent] = true
		}
	}
	var bad []string
	for _, e := range entries {
		if e.Kind != layer.Link {
			continue
		}
		if target, ok := l.resolve(changes, dirs, e.Path); !ok || l.secret(target) {
			bad = append(bad, e.Path)
		} else {
			kept = append(kept, e.Path)
		}
	}
	for _, name := range bad {
		drop(name, "it may lead to the grader's files")
	}
	return kept
}

func (l *layout) secret(name string) bool {
	_, hidden := l.hidden[name]
	return hidden || l.holders[name] || l.score.Logs && layer.Within(name, testsFolder)
}

// resolve follows a path through the links that the host knows. It fails where
// the end depends on who looks (/proc and /dev), or on ".." after what may be a
// link of the image.
func (l *layout) resolve(changes *layer.Changes, dirs map[string]bool, name string) (string, bool) {
	at, rest := "/", strings.Split(name, "/")
	for hops := 0; len(rest) > 0; {
		step := rest[0]
		rest = rest[1:]
		if step == ".." && !dirs[at] && !l.holders[at] && !l.visible[at].Dir {
			return "", false
		}
		next := path.Join(at, step)
		if layer.Within(next, "/proc", "/sys", "/dev") && next != "/dev" && next != "/dev/null" || len(next) > 4096 {
			return "", false
		}
		target := l.visible[next].Link
		if f, ok := l.hidden[next]; ok && !f.Dir {
			return next, true
		} else if e, ok := changes.Lookup(next); ok {
			target = e.Target
		}
		if target == "" {
			at = next
			continue
		}
		if hops++; hops > maxHops || len(rest) > 256 {
			return "", false
		}
		if path.IsAbs(target) {
			at = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return at, true
}
