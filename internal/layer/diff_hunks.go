package layer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/bluekeyes/go-gitdiff/gitdiff"
)

const (
	// maxFuzz lines of context may differ at each end of a hunk, as with SWE-bench's `patch --fuzz=5`.
	maxFuzz = 5
	// maxComparisons bounds the search for hunks that have moved.
	maxComparisons = 200_000_000
)

// hunk is a change to some lines, with their context.
type hunk struct {
	before, after []string
	// leading and trailing count the lines of context.
	leading, trailing int
	// at and afterAt are where the diff says that each side starts, from 0.
	at, afterAt int
}

func hunkOf(fragment *gitdiff.TextFragment) hunk {
	h := hunk{leading: int(fragment.LeadingContext), trailing: int(fragment.TrailingContext)}
	for _, line := range fragment.Lines {
		if line.Old() {
			h.before = append(h.before, line.Line)
		}
		if line.New() {
			h.after = append(h.after, line.Line)
		}
	}
	h.at = int(min(max(fragment.OldPosition, 0), maxPatched)) - min(len(h.before), 1)
	h.afterAt = int(min(max(fragment.NewPosition, 0), maxPatched)) - min(len(h.after), 1)
	return h
}

func (h hunk) reversed() hunk {
	h.before, h.after, h.at, h.afterAt = h.after, h.before, h.afterAt, h.at
	return h
}

// fuzzed drops up to n lines of context at each end.
func (h hunk) fuzzed(n int) hunk {
	head, tail := min(n, h.leading), min(n, h.trailing)
	h.before, h.after = h.before[head:len(h.before)-tail], h.after[head:len(h.after)-tail]
	h.leading, h.trailing, h.at = h.leading-head, h.trailing-tail, h.at+head
	return h
}

// applyHunks finds each hunk near where it says that it is. The library wants exact line numbers, which git and patch(1) do not.
func (p *patcher) applyHunks(old string, fragments []*gitdiff.TextFragment) (string, error) {
	lines := slices.Collect(strings.Lines(old))
	var placed []hunk
	done, shift := 0, 0
	for i, fragment := range fragments {
		stated := hunkOf(fragment)
		if p.manner == reversed {
			stated = stated.reversed()
		}
		stated.at += shift
		h, found := p.place(lines, stated, done, i == 0)
		if !found {
			return "", fmt.Errorf("hunk %d matches no lines", i+1)
		}
		placed = append(placed, h.fuzzed(len(lines)))
		if p.manner == fuzzy { // git takes hunks in any order, and patch(1) does not
			done, shift = h.at+len(h.before)-h.trailing, shift+h.at-stated.fuzzed(stated.leading-h.leading).at
		}
	}
	slices.SortStableFunc(placed, func(a, b hunk) int { return a.at - b.at })
	var patched []string
	done = 0
	for _, h := range placed {
		if h.at < done {
			return "", fmt.Errorf("two hunks change line %d", h.at+1)
		}
		patched, done = append(append(patched, lines[done:h.at]...), h.after...), h.at+len(h.before)
	}
	return joinLines(append(patched, lines[done:]...)), nil
}

// place returns as much of a hunk as matches, with its place, from line first on.
func (p *patcher) place(lines []string, stated hunk, first int, mayBeApplied bool) (hunk, bool) {
	for fuzz := 0; fuzz == 0 || p.manner == fuzzy && fuzz <= maxFuzz; fuzz++ {
		h := stated.fuzzed(fuzz)
		if h.at = p.find(lines, h.before, max(0, first-h.leading), h.at); h.at >= 0 {
			return h, true
		}
		// More fuzz would make the same change a second time.
		if mayBeApplied && p.manner == fuzzy && len(h.after) > 0 && p.find(lines, h.after, first, stated.afterAt) >= 0 {
			break
		}
	}
	return hunk{}, false
}

// joinLines ends a line that was a file's last and no longer is, so that it does not run into the next.
func joinLines(lines []string) string {
	var text strings.Builder
	for i, line := range lines {
		if text.WriteString(line); i < len(lines)-1 && !strings.HasSuffix(line, "\n") {
			text.WriteByte('\n')
		}
	}
	return text.String()
}

// find returns where wanted is in lines, from first on and nearest to near, or -1.
func (p *patcher) find(lines, wanted []string, first, near int) int {
	last := len(lines) - len(wanted)
	near = max(first, min(near, last))
	for distance := 0; (near+distance <= last || near-distance >= first) && p.effort > 0; distance++ {
		for _, at := range [...]int{near + distance, near - distance} {
			if at < first || at > last {
				continue
			}
			n := 0
			for n < len(wanted) && lines[at+n] == wanted[n] {
				n++
			}
			if p.effort -= n + 1; n == len(wanted) {
				return at
			}
		}
	}
	return -1
}
