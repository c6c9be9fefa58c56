package testlog

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	sympyFile    = regexp.MustCompile(`^(\S+\.py)\[(\d+|\?)\]\s*(.*)$`)
	sympyStart   = regexp.MustCompile(`^(test_\w*)(?: |$)`)
	sympyEnd     = regexp.MustCompile(`(?:^| )(ok|[FEfXswTK])(?: +\[(?:OK|FAIL)\])?$`)
	sympyDetail  = regexp.MustCompile(`^_* ?(\S+\.py):(test_\w*) ?_*$`)
	sympyClosing = regexp.MustCompile(`^[= ]*tests finished: (?:(\d+) passed)?`)
	sympyStatus  = map[string]Status{
		"ok": Passed, "X": Passed, "f": ExpectedFailure, "s": Skipped, "w": Skipped, "T": Skipped, "K": Skipped, "F": Failed, "E": Errored,
	}
)

// SymPy reads the log of SymPy's bin/test --verbose.
func SymPy(log string) *Report {
	r := &Report{}
	type result struct{ file, name, word string }
	var pending []result
	// Lists name tests without their file, and then the last of a name counts.
	latest, oks := map[string]*Test{}, map[*Test]bool{}
	// A test may print, so its last word decides. ended says that it has an entry in pending.
	file, running, ended, passed := "", "", false, 0
	verbose, blamed := false, false
	for line := range lines(log) {
		if match := sympyClosing.FindStringSubmatch(line); match != nil {
			n, _ := strconv.Atoi(match[1])
			for _, p := range pending {
				name := strings.TrimPrefix(p.file+":"+p.name, ":")
				if p.word == "detail" {
					if t := r.byName[name]; t != nil {
						t.Status = max(t.Status, Failed)
					} else if t := latest[p.name]; t != nil {
						t.Status = max(t.Status, Failed)
					} else {
						latest[p.name] = r.add(name, Failed, "")
					}
					continue
				}
				t := r.add(name, sympyStatus[p.word], "")
				if latest[p.name] = t; p.word == "ok" {
					oks[t] = true
				}
			}
			r.Closings, passed, pending, running = r.Closings+1, passed+min(n, maxTests), nil, ""
			continue
		}
		if match := sympyFile.FindStringSubmatch(line); match != nil {
			if file, running = match[1], ""; match[2] == "?" {
				pending = append(pending, result{file, "import", "E"})
			}
			line = match[3]
		}
		if match := sympyDetail.FindStringSubmatch(line); match != nil && (line[0] == '_' || line[0] == ' ') {
			pending = append(pending, result{match[1], match[2], "detail"})
			running, blamed = "", true
			continue
		}
		if ended && (strings.HasPrefix(line, "___") || strings.HasPrefix(line, "===")) {
			running = ""
		}
		if match := sympyStart.FindStringSubmatch(line); match != nil {
			running, ended, verbose, line = match[1], false, true, line[len(match[1]):]
		}
		if match := sympyEnd.FindStringSubmatch(line); match != nil && running != "" {
			if ended {
				pending = pending[:len(pending)-1]
			}
			pending, ended = append(pending, result{file, running, match[1]}), true
		}
		if ended && (strings.HasSuffix(line, "[OK]") || strings.HasSuffix(line, "[FAIL]")) { // the end of a file
			running = ""
		}
	}
	for name, t := range latest {
		t.aliases = append(t.aliases, name)
	}
	r.Terse = !verbose && (blamed || passed > 0)
	if len(oks) > passed {
		r.odd("the log has more passes than the runner counted")
	}
	return r
}
