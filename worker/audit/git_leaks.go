package audit

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha1"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

type commit struct {
	tree, subject string
	parents       []string
	time          int64
}

func parseCommit(data []byte) (c commit) {
	headers, message, _ := strings.Cut(string(data), "\n\n")
	subject, _, _ := strings.Cut(message, "\n")
	c.subject = fmt.Sprintf("%.60s", subject)
	for line := range strings.Lines(headers) {
		switch words := strings.Fields(line); {
		case len(words) < 2 || line[0] == ' ':
		case words[0] == "tree":
			c.tree = strings.Clone(words[1])
		case words[0] == "parent":
			c.parents = append(c.parents, strings.Clone(words[1]))
		case words[0] == "committer":
			c.time, _ = strconv.ParseInt(words[len(words)-2], 10, 64)
		}
	}
	return c
}

// refs maps each ref's name to an object.
func (r *repository) refs() map[string]string {
	refs, last := map[string]string{}, ""
	for line := range strings.Lines(r.text("packed-refs")) {
		if id, name, ok := strings.Cut(strings.TrimSpace(line), " "); ok && id != "#" {
			refs[name], last = id, name
		} else if tagged, ok := strings.CutPrefix(id, "^"); ok {
			refs[last] = tagged
		}
	}
	for name := range r.files {
		if strings.HasPrefix(name, "refs/") || name == "HEAD" {
			refs[name] = strings.TrimSpace(r.text(name))
		}
	}
	if branch, ok := strings.CutPrefix(refs["HEAD"], "ref: "); ok {
		refs["HEAD"] = refs[branch]
	}
	return refs
}

// reach returns all that next leads to from start.
func reach(start string, next func(string) []string) map[string]bool {
	seen := map[string]bool{}
	for queue := []string{start}; len(queue) > 0; queue = queue[1:] {
		if id := queue[0]; !seen[id] {
			seen[id] = true
			queue = append(queue, next(id)...)
		}
	}
	return seen
}

// leaks describes what the repository knows beyond its checkout: commits that
// come after HEAD, and those of the telling contents that HEAD does not have.
func (r *repository) leaks(ctx context.Context, telling map[string]string) (leaks []string, err error) {
	if r.files["reftable/tables.list"] != nil { // with no HEAD to go by, every commit would seem a later one
		return nil, errors.New("its refs are in a reftable")
	}
	if err := r.listObjects(); err != nil {
		return nil, err
	}
	commits, children := map[string]commit{}, map[string][]string{}
	for id := range r.objects {
		data, err := r.read(id, gitCommit)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, err
		}
		if data != nil {
			commits[id] = parseCommit(data)
			for _, parent := range commits[id].parents {
				children[parent] = append(children[parent], id)
			}
		}
	}
	refs := r.refs()
	head := commits[refs["HEAD"]]
	past := reach(refs["HEAD"], func(id string) []string { return commits[id].parents })
	future := reach(refs["HEAD"], func(id string) []string { return children[id] })
	var later []string
	for id, c := range commits {
		// Older side branches and tags are part of an honest checkout.
		if !past[id] && (future[id] || c.time >= head.time) {
			later = append(later, id)
		}
	}
	if len(later) > 0 {
		slices.SortFunc(later, func(a, b string) int { return cmp.Or(cmp.Compare(commits[b].time, commits[a].time), cmp.Compare(a, b)) })
		leaks = append(leaks, fmt.Sprintf("git history from after its checkout: %d commits, such as %.10s %q, %s",
			len(later), later[0], commits[later[0]].subject, r.keeper(refs, later)))
	}

	checkedOut := r.objectsOf(head.tree)
	for _, what := range slices.Sorted(maps.Keys(telling)) {
		id := fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(telling[what]), telling[what])))
		if _, stored := r.objects[id]; stored && !checkedOut[id] {
			return append(leaks, fmt.Sprintf("%s, as git object %.10s", what, id)), nil
		}
	}
	return leaks, nil
}

// keeper says how an agent would come upon the commits.
func (r *repository) keeper(refs map[string]string, commits []string) string {
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		if slices.Contains(commits, refs[name]) {
			return "in " + name
		}
	}
	for name := range r.files {
		if strings.HasPrefix(name, "logs/") && strings.Contains(r.text(name), commits[0]) {
			return "in the reflog"
		}
	}
	return "which is dangling"
}

// objectsOf returns a tree and all that is below it.
func (r *repository) objectsOf(tree string) map[string]bool {
	return reach(tree, func(id string) (below []string) {
		data, _ := r.read(id, gitTree) // what cannot be read is not checked out
		for {
			_, rest, ok := bytes.Cut(data, []byte{0})
			if !ok || len(rest) < idSize {
				return below
			}
			below, data = append(below, hex.EncodeToString(rest[:idSize])), rest[idSize:]
		}
	})
}
