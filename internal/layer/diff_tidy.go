package layer

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	firstHeader = regexp.MustCompile(`(?m)^([ \t]*)(?:diff -|--- |Index: ).*?(\r?)$`)
	hunkHeader  = regexp.MustCompile(`^@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@`)
	gitNewName  = regexp.MustCompile(`^diff --git a/.* (b/.*)\n`)
)

// tidied rewrites what patch(1) accepts and git does not, so that one parser reads both.
func tidied(diff string) string {
	indent, windows := "", false
	if m := firstHeader.FindStringSubmatch(diff); m != nil {
		indent, windows = m[1], m[2] != ""
	}
	var out strings.Builder
	// oldLeft and newLeft count down a hunk. header holds the lines since the last one, if a file's header is among them.
	oldLeft, newLeft, header, afterHunk := 0, 0, []string(nil), false
	for line := range strings.Lines(diff) {
		if line = strings.TrimPrefix(line, indent); windows && strings.HasSuffix(line, "\r\n") {
			line = line[:len(line)-2] + "\n"
		}
		if line == "" {
			continue
		}
		counts := hunkHeader.FindStringSubmatch(line)
		switch {
		case oldLeft > 0 || newLeft > 0:
			if line[0] == '\t' { // context that lost its space
				line = " " + line
			}
			if line[0] != '+' && line[0] != '\\' {
				oldLeft--
			}
			if line[0] != '-' && line[0] != '\\' {
				newLeft--
			}
		case counts != nil && (afterHunk || header != nil):
			out.WriteString(completed(header))
			oldLeft, newLeft, header, afterHunk = lineCount(counts[1]), lineCount(counts[2]), nil, true
		case counts != nil:
			continue // patch(1) passes over a hunk that anything parts from the one before
		case strings.HasPrefix(line, "diff --git "):
			out.WriteString(strings.Join(header, ""))
			header, afterHunk = []string{line}, false
			continue
		case header != nil || strings.HasPrefix(line, "--- ") || strings.HasPrefix(line, "+++ "):
			header, afterHunk = append(header, line), false
			continue
		case line[0] != '\\':
			afterHunk = false
		}
		out.WriteString(line)
	}
	return out.String() + strings.Join(header, "")
}

func lineCount(text string) int {
	if text == "" {
		return 1
	}
	n, _ := strconv.Atoi(text)
	return n
}

// completed adds to git's header of a file the lines that git would miss.
func completed(header []string) string {
	text := strings.Join(header, "")
	m := gitNewName.FindStringSubmatch(text)
	if m == nil {
		return text
	}
	if strings.Contains(text, "\n--- ") && !strings.Contains(text, "\n+++ ") {
		text += "+++ " + m[1] + "\n"
	}
	for side, mode := range map[string]string{"\n--- /dev/null": "new file mode", "\n+++ /dev/null": "deleted file mode"} {
		if strings.Contains(text, side) && !strings.Contains(text, "\n"+mode) {
			text = m[0] + mode + " 100644\n" + text[len(m[0]):]
		}
	}
	return text
}
