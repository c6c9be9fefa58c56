package scoring

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

var fenceTags = map[string]string{
	"python": "python", "python3": "python", "py": "python", "py3": "python",
	"c": "c", "cpp": "cpp", "c++": "cpp", "cc": "cpp", "cxx": "cpp", "go": "go", "golang": "go", "rust": "rust", "rs": "rust",
	"java": "java", "javascript": "javascript", "js": "javascript", "node": "javascript", "nodejs": "javascript",
	"shell": "shell", "sh": "shell", "bash": "shell",
}

func languageOf(tag, fallback string) string { return cmp.Or(fenceTags[tag], fallback) }

// codeBlocks returns the pieces of a completion that may be code in language, which may be empty.
func codeBlocks(completion, language string) []block {
	text := reply(completion)
	if inner, ok := strings.CutPrefix(strings.TrimSpace(text), "<answer>"); ok {
		text = strings.TrimSuffix(inner, "</answer>")
	}
	blocks := fencedBlocks(text, language)
	if blocks == nil {
		return []block{{code: text}}
	}
	fitting := filter(blocks, func(b block) bool {
		named := fenceTags[b.tag]
		return strings.TrimSpace(b.code) != "" && (b.tag == "" || named != "" && (language == "" || named == language))
	})
	if fitting == nil {
		return blocks // mislabelled, perhaps
	}
	return fitting
}

func filter(blocks []block, keep func(block) bool) (kept []block) {
	for _, b := range blocks {
		if keep(b) {
			kept = append(kept, b)
		}
	}
	return kept
}

// narrow keeps the blocks that match, if any do.
func narrow(blocks []block, pattern *regexp.Regexp) []block {
	if kept := filter(blocks, func(b block) bool { return pattern.MatchString(b.code) }); kept != nil {
		return kept
	}
	return blocks
}

var (
	returns    = regexp.MustCompile(`(?m)^[^#\n]*\b(?:return|yield)\b`)
	identifier = regexp.MustCompile(`[A-Za-z_]\w*`)
	// definition finds the names that Python's top level binds, in one of its groups.
	definition = regexp.MustCompile(`(?m)^(?:(?:async def|def|class) +(\w+)|(\w+) *=[^=]|(?:from [\w.]+ )?import +(.+))`)
	readsInput = regexp.MustCompile(`\bmain *\(|\binput\b|stdin|open\(0|Sync\(0|\bread\b`)
	prints     = regexp.MustCompile(`print|stdout|console\.log|\becho\b`)
)

// functionCode returns the Python that defines entry, or is its body. Later
// blocks are revisions if they define it too, and otherwise examples or helpers.
func functionCode(completion, entry string) string {
	blocks := codeBlocks(completion, "python")
	if len(blocks) == 1 {
		return blocks[0].code
	}
	name := regexp.QuoteMeta(identifier.FindString(entry))
	defines := regexp.MustCompile(`(?m)^[ \t]*(?:async def|def|class) +` + name + `\b|^` + name + ` *=[^=]`)
	candidates := narrow(narrow(blocks, defines), returns)
	main := candidates[len(candidates)-1]
	if !defines.MatchString(main.code) {
		return main.code
	}
	return withHelpers(main, filter(blocks, func(b block) bool { return !defines.MatchString(b.code) }))
}

// withHelpers puts before main the blocks that define what it uses and lacks.
func withHelpers(main block, others []block) string {
	code := main.code
	lacks := map[string]bool{}
	for _, name := range identifier.FindAllString(code, -1) {
		lacks[name] = true
	}
	for _, name := range definedIn(code) {
		delete(lacks, name)
	}
	for _, b := range slices.Backward(others[max(0, len(others)-16):]) {
		names := definedIn(b.code)
		usesMain := slices.ContainsFunc(definedIn(main.code), func(name string) bool {
			return !slices.Contains(names, name) && strings.Contains(b.code, name+"(")
		})
		if !usesMain && slices.ContainsFunc(names, func(name string) bool { return lacks[name] }) {
			code = b.code + "\n" + code
			for _, name := range names {
				delete(lacks, name)
			}
		}
	}
	return code
}

func definedIn(code string) (names []string) {
	for _, m := range definition.FindAllStringSubmatch(code, 64) {
		names = append(names, identifier.FindAllString(m[1]+m[2]+m[3], 16)...)
	}
	return names
}

// programCode returns the last block that is a whole program, and its language.
func programCode(completion, language string) (code, chosen string) {
	blocks := codeBlocks(completion, language)
	// Beside a program, shell shows how to run it.
	if others := filter(blocks, func(b block) bool { return languageOf(b.tag, "shell") != "shell" }); others != nil && language == "" {
		blocks = others
	}
	if len(blocks) > 1 {
		blocks = narrow(narrow(blocks, readsInput), prints)
	}
	if tagged := filter(blocks, func(b block) bool { return b.tag != "" }); tagged != nil {
		blocks = tagged
	}
	last := blocks[len(blocks)-1]
	return last.code, cmp.Or(language, fenceTags[last.tag], "python")
}
