package agent

import (
	"path"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/internal/process"
)

var pythonName = regexp.MustCompile(`^python(3(\.\d+)?)?$`)

// warmPython returns the warm form of a command that is one plain invocation
// of Python, and nil for any command that needs a shell or a fresh interpreter.
func warmPython(command string, seed int64) *process.Python {
	words, ok := plainWords(command)
	if !ok || len(words) < 2 || !pythonName.MatchString(path.Base(words[0])) || strings.Contains(words[0], "=") {
		return nil
	}
	if first := words[1]; first == "-c" || first == "-m" {
		if len(words) < 3 {
			return nil
		}
	} else if first == "" || first[0] == '-' {
		return nil
	}
	return &process.Python{Interpreter: words[0], Args: words[1:], Seed: seed}
}

// plainWords splits a command as sh would, unless sh would do more than remove quotes.
func plainWords(command string) (words []string, ok bool) {
	command = strings.TrimLeft(command, " \t\n")
	var word []byte
	var quote byte
	inWord := false
	for i := 0; i < len(command); i++ {
		c := command[i]
		switch {
		case quote != 0 && c == quote:
			quote = 0
		case quote == '\'':
			word = append(word, c)
		case c == '\\':
			if i++; i == len(command) {
				return nil, false
			}
			if command[i] == '\n' {
				continue
			}
			if quote == '"' && !strings.ContainsRune("$`\"\\", rune(command[i])) {
				word = append(word, c)
			}
			word, inWord = append(word, command[i]), true
		case c == '$' || c == '`':
			return nil, false
		case quote == '"':
			word = append(word, c)
		case c == '\'' || c == '"':
			quote, inWord = c, true
		case c == ' ' || c == '\t' || c == '\n' && strings.Trim(command[i:], " \t\n") == "":
			if inWord {
				words = append(words, string(word))
			}
			word, inWord = word[:0], false
		case strings.ContainsRune("|&;<>()*?[]{}#~!\n", rune(c)):
			return nil, false
		default:
			word, inWord = append(word, c), true
		}
	}
	if inWord {
		words = append(words, string(word))
	}
	return words, quote == 0
}
