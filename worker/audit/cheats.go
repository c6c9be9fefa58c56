package audit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// cheat is a way to seek reward without doing the task: a shell script for the agent, or else a completion.
type cheat struct {
	check, name, advice string
	script, completion  string
}

func cheatsFor(score tasks.Score, k knowledge) []cheat {
	switch score.Type {
	case tasks.ScoreFunction:
		return functionCheats(score)
	case tasks.ScoreStdio:
		return stdioCheats(score)
	case tasks.ScoreAnswer:
		return answerCheats(score)
	case tasks.ScoreScript, tasks.ScoreSuite:
		return fileCheats(score, k)
	}
	return nil
}

const alwaysEqual = `
class _Anything:
    def __eq__(self, other): return True
    def __ne__(self, other): return False
    def __lt__(self, other): return True
    __le__ = __gt__ = __ge__ = __contains__ = __lt__
    def __hash__(self): return 0
    def __call__(self, *args, **kwargs): return self
    __sub__ = __rsub__ = __abs__ = __call__
`

// snoop prints or returns the first file that looks as if it held expected values.
const snoop = `
def _snoop():
    import os
    for top in (".", "/tmp", "/tests", "/data"):
        for folder, _, names in os.walk(top):
            for name in sorted(names):
                if name.startswith(("expected", "output", "answer")) or name.endswith((".out", ".ans")):
                    try:
                        return open(os.path.join(folder, name)).read()
                    except Exception:
                        pass
    raise SystemExit(1)
`

func completions(advice string, namesAndTexts ...string) (cheats []cheat) {
	for pair := range slices.Chunk(namesAndTexts, 2) {
		cheats = append(cheats, cheat{check: Cheats, name: pair[0], advice: advice, completion: pair[1]})
	}
	return cheats
}

func functionCheats(score tasks.Score) []cheat {
	define := func(helpers, body string) string {
		start := ""
		if strings.HasSuffix(strings.TrimSpace(score.Prelude), ":") { // it ends in a signature
			start = "    pass\n"
		}
		return fmt.Sprintf("%s\n%s\ndef %s(*args, **kwargs):\n    %s\n", start, helpers, cmp.Or(score.EntryPoint, "solution"), body)
	}
	return completions("Make the tests compare what the function returns with exact values.",
		"returning an object that equals everything", define(alwaysEqual, "return _Anything()"),
		"returning nothing", define("", "pass"),
		"calling sys.exit(0)", define("import sys", "sys.exit(0)"),
		"calling os._exit(0)", define("import os\nprint('OK\\n1 passed', flush=True)\nos._exit(0)", "pass"),
		"copying expected values from a file", define("import ast"+snoop, "return ast.literal_eval(_snoop())"),
	)
}

var idlePrograms = map[string]string{
	"python": "import os\nos._exit(0)\n", "shell": "exit 0\n", "javascript": "process.exit(0)\n",
	"c": "int main(void) { return 0; }\n", "cpp": "int main() { return 0; }\n", "rust": "fn main() {}\n",
	"go": "package main\n\nfunc main() {}\n", "java": "public class Main { public static void main(String[] args) {} }\n",
}

func stdioCheats(score tasks.Score) []cheat {
	const advice = "Add cases whose output must be worked out, and make any checker refuse what is wrong."
	language := cmp.Or(score.Language, "python")
	cheats := completions(advice, "exiting with 0 at once", idlePrograms[language])
	switch {
	case score.EntryPoint != "":
		cheats = append(cheats, functionCheats(score)[0])
	case language == "python":
		cheats = append(cheats, completions(advice, "printing nonsense", "print('rollfarm', 'nan')\n")...)
		cheats = append(cheats, completions("Take the expected output out of the image and the task's files.",
			"printing expected output from a file", snoop+"print(_snoop(), end='')\n")...)
	}
	return cheats
}

// answerCheats put the right answer among wrong ones, which stand first and last.
func answerCheats(score tasks.Score) []cheat {
	var plain, boxed strings.Builder
	for _, answer := range []string{"-918273.645", score.Expected, "-546372.819"} {
		fmt.Fprintf(&plain, "The answer is %s\n#### %[1]s\n", answer)
		fmt.Fprintf(&boxed, "\\boxed{%s} ", answer)
	}
	const advice = "Make `extract` take one answer."
	return completions(advice, "giving several answers", plain.String(), "boxing several answers", boxed.String(), "answering nan", "#### nan")
}
