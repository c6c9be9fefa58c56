package scoring

import (
	"bytes"
	"encoding/json"
	"io"
	"regexp"
	"slices"
	"strings"
)

// reply returns what a model said last, without its chat wrapping and its reasoning.
func reply(completion string) string {
	text := lastMessage(strings.TrimPrefix(completion, "\uFEFF"))
	for _, tag := range []string{"think", "thinking"} {
		opener, closer := "<"+tag+">", "</"+tag+">"
		opened := strings.HasPrefix(strings.TrimSpace(text), opener)
		end := strings.LastIndex(text, closer)
		switch {
		case end < 0 && opened:
			return "" // it never got to an answer
		case end < 0:
			continue
		case opened:
			end = strings.Index(text, closer)
		case startsAsCode(text) || quotedOnItsLine(text, end):
			continue
		}
		// A chat template may have put the opening tag in the prompt.
		text = text[end+len(closer):]
	}
	return text
}

func quotedOnItsLine(text string, at int) bool {
	line := text[strings.LastIndexByte(text[:at], '\n')+1 : at]
	return strings.Count(line, `"`)%2 == 1 || strings.HasSuffix(line, "'") || strings.HasSuffix(line, "`")
}

type chatMessage struct {
	Role      string
	Content   json.RawMessage
	ToolCalls json.RawMessage `json:"tool_calls"`
}

var chatRoles = []string{"system", "developer", "user", "assistant", "model", "tool", "function"}

// isSpoken tells a message from other JSON that has the key "role", which may be the very answer.
func (m chatMessage) isSpoken() bool {
	return slices.Contains(chatRoles, m.Role) && (m.Content != nil || m.ToolCalls != nil)
}

// lastMessage returns the assistant's last words if text is a chat in JSON, or else text.
func lastMessage(text string) string {
	list := strings.TrimSpace(text)
	if strings.HasPrefix(list, "{") {
		list = "[" + list + "]"
	}
	last, spoken := "", false
	isList := strings.HasPrefix(list, "[") && eachItem(strings.NewReader(list), func(message *chatMessage) {
		if spoken = spoken || message.isSpoken(); message.Role != "assistant" && message.Role != "model" {
			return
		} else if content := message.text(); strings.TrimSpace(content) != "" {
			last = content
		}
	})
	if !isList || !spoken {
		return text
	}
	return last
}

// text is the message's content, which may come in parts.
func (m chatMessage) text() (content string) {
	if json.Unmarshal(m.Content, &content) == nil {
		return content
	}
	var joined strings.Builder
	isList := eachItem(bytes.NewReader(m.Content), func(part *struct{ Type, Text string }) {
		if part.Type == "text" || part.Type == "output_text" {
			joined.WriteString(part.Text + "\n")
		}
	})
	if !isList {
		return ""
	}
	return strings.TrimSuffix(joined.String(), "\n")
}

// eachItem reports whether text is a JSON list of T.
// It holds one at a time, since an empty item is far larger than its text.
func eachItem[T any](text io.Reader, visit func(*T)) bool {
	decoder := json.NewDecoder(text)
	if opening, _ := decoder.Token(); opening != json.Delim('[') {
		return false
	}
	for item, empty := new(T), new(T); decoder.More(); *item = *empty {
		if decoder.Decode(item) != nil {
			return false
		}
		visit(item)
	}
	closing, _ := decoder.Token()
	_, end := decoder.Token()
	return closing == json.Delim(']') && end == io.EOF
}

var codeStart = regexp.MustCompile(`^(?:[ \t]*\r?\n)*(?:\t| {2,}[^\s<*-]|#include|#!|"""|'''|//|/\*|@\w|(?:async )?def \w+\(|class \w+ ?[:({]|` +
	`import [\w."(]|from [\w.]+ import |return\b|package \w+;?\r?\n|use \w+::|fn \w+\(|public class |print\(|[a-z_][\w, ]* = \S+[^.]*?(?:\n|$))`)

func startsAsCode(text string) bool { return codeStart.MatchString(text[:min(len(text), 400)]) }

// block is a piece of code, with the language that its fence names.
type block struct{ tag, code string }

var (
	fenceLine = regexp.MustCompile("^([ \t]*)(`{3,}|~{3,})[ \t]*([\\w+#-]*)[^`]*$")
	// Prose may run up to the fence: "Here it is: ```python".
	lateFence = regexp.MustCompile("^()(?:[^`#\"]|`[^`]+`)*[^`#\"'\\s] ?(`{3,})([\\w+#-]+)\\s*$")
)

// fencedBlocks returns nil for text without a fence outside its strings and comments.
func fencedBlocks(text, language string) (blocks []block) {
	if !strings.Contains(text, "```") && !strings.Contains(text, "~~~") {
		return nil
	}
	var fence, indent, tag string
	var code strings.Builder
	literals := literals{text: text, language: language, unclosed: map[string]bool{}}
	for at := 0; at < len(text); {
		line := text[at:lineEnd(text, at)]
		bare := strings.TrimSpace(line)
		var m []string
		if fence == "" && (strings.Contains(line, "```") || strings.HasPrefix(bare, "~~~")) {
			if m = fenceLine.FindStringSubmatch(line); m == nil {
				m = lateFence.FindStringSubmatch(line)
			}
		}
		switch {
		case m != nil:
			leads := blocks == nil && startsAsCode(text[:at])
			if leads {
				blocks = append(blocks, block{code: text[:at]})
			}
			// After code, a bare fence closes one that the prompt opened.
			if !leads || m[3] != "" {
				indent, fence, tag = m[1], m[2], strings.ToLower(m[3])
				literals.language = languageOf(tag, language)
			}
		case fence != "" && strings.HasSuffix(bare, fence) && (strings.Trim(bare, fence[:1]) == "" || endsCode(bare, fence)):
			if last := strings.TrimRight(line, " \t\r\n"+fence[:1]); last != "" {
				code.WriteString(strings.TrimPrefix(last, indent) + "\n")
			}
			blocks, fence, literals.language = append(blocks, block{tag, code.String()}), "", language
			code.Reset()
		default:
			line = text[at:literals.endOfLine(at)]
			if fence != "" {
				for part := range strings.Lines(line) {
					code.WriteString(strings.TrimPrefix(part, indent))
				}
			}
		}
		at += len(line)
	}
	if fence != "" {
		blocks = append(blocks, block{tag, code.String()})
	}
	return blocks
}

// endsCode reports whether a fence that shares its line closes a block, and is not in a comment.
func endsCode(line, fence string) bool {
	return fence[0] == '`' && strings.Count(line, "`") == len(fence) && !strings.Contains(line, "#") && !strings.Contains(line, "//")
}

func lineEnd(text string, at int) int {
	if n := strings.IndexByte(text[at:], '\n'); n >= 0 {
		return at + n + 1
	}
	return len(text)
}

// literals finds the strings and comments that span lines, in which a fence is only text.
type literals struct {
	text, language string
	unclosed       map[string]bool // so that no search to the end is made twice
}

var hereDocument = regexp.MustCompile(`^<<-?[ ]?['"]?([A-Za-z_]\w*)`)

// endOfLine returns the end of the line that starts at at, or of the one on which its last literal ends.
func (l *literals) endOfLine(at int) int {
	hashes := l.language == "python" || l.language == "shell" || l.language == ""
	slashes := l.language != "python" && l.language != "shell"
	for at < len(l.text) && l.text[at] != '\n' {
		rest := l.text[at:]
		opener, closer := "", ""
		switch c := rest[0]; {
		case hashes && c == '#', slashes && strings.HasPrefix(rest, "//"):
			return lineEnd(l.text, at)
		case strings.HasPrefix(rest, `"""`), strings.HasPrefix(rest, "'''"):
			opener, closer = rest[:3], rest[:3]
		case slashes && strings.HasPrefix(rest, "/*"):
			opener, closer = "/*", "*/"
		case slashes && strings.HasPrefix(rest, `R"(`):
			opener, closer = `R"(`, `)"`
		case slashes && strings.HasPrefix(rest, `r#"`):
			opener, closer = `r#"`, `"#`
		case l.language == "shell" && c == '<':
			if m := hereDocument.FindStringSubmatch(rest[:min(len(rest), 80)]); m != nil {
				opener, closer = m[0], "\n"+m[1]
			}
		case c == '"' || c == '\'' || c == '`':
			for at++; at < len(l.text) && l.text[at] != c; at++ {
				if l.text[at] == '\n' {
					return at + 1
				} else if l.text[at] == '\\' && at+1 < len(l.text) {
					at++
				}
			}
		}
		if opener != "" && !l.unclosed[closer] && len(l.unclosed) < 16 {
			if n := strings.Index(rest[len(opener):], closer); n >= 0 {
				at += len(opener) + n + len(closer)
				continue
			}
			l.unclosed[closer] = true
		}
		at += max(1, len(opener))
	}
	return min(at+1, len(l.text))
}
