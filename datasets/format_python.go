package datasets

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

var pythonName = regexp.MustCompile(`^[\pL_][\pL\pN_]*$`)

func humanEval(r *record) tasks.Draft {
	prompt, entryPoint, test := r.text("prompt"), trim(r.text("entry_point")), r.text("test")
	if !pythonName.MatchString(entryPoint) {
		r.fail("entry_point", "%.60q is not the name of a Python function; write it like add", entryPoint)
	}
	if strings.TrimSpace(test) == "" {
		r.fail("test", "it is empty; write Python that defines check(candidate)")
	}
	r.drop("base_input", "plus_input") // EvalPlus's
	return tasks.Draft{CPUTime: 3 * time.Second, Task: tasks.Task{
		Prompt: prompt, Solution: r.optional("canonical_solution"),
		Score: tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: entryPoint, Prelude: prompt,
			Tests: test + "\ncheck(" + entryPoint + ")\n",
		},
	}}
}

func mbpp(r *record) tasks.Draft {
	text, code, asserts := r.text(cmp.Or(r.first("text"), "prompt")), r.optional("code"), r.texts("test_list")
	if len(asserts) == 0 {
		r.fail("test_list", "it is empty, so any code would pass; add at least one assert")
		return tasks.Draft{}
	}
	setup := r.texts("test_imports")
	if extra := r.optional("test_setup_code"); trim(extra) != "" {
		setup = append(setup, extra)
	}
	r.drop("challenge_test_list", "test")
	entryPoint := cmp.Or(r.optional("entry_point"), calledFunction(asserts, code))
	if !pythonName.MatchString(entryPoint) {
		r.fail("test_list", "cannot tell which function the asserts test; add the column entry_point")
	}
	return tasks.Draft{Task: tasks.Task{
		Prompt:   text + "\nYour code should pass this test:\n" + asserts[0] + "\n",
		Solution: code,
		Score: tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: entryPoint,
			Tests: strings.ReplaceAll(strings.Join(slices.Concat(setup, asserts), "\n")+"\n", "\r\n", "\n"),
		},
	}}
}

var (
	// Strings are matched so that what is in them is passed over.
	pythonCall       = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|([\pL_][\pL\pN_.]*)\s*\(`)
	pythonDefinition = regexp.MustCompile(`(?m)^(?:(def|class)\s+([\pL\pN_]+)|([\pL\pN_]+)\s*=\s*lambda)`)
	// resultWrappers are what asserts put around the call that they test.
	resultWrappers = strings.Fields("assert not abs all any bool dict float frozenset int isinstance len list max min round set sorted str sum tuple type")
)

// maxMatches bounds the calls and definitions that are looked at, each of which takes far more memory than its text.
const maxMatches = 10_000

// calledFunction returns the first function that the asserts call and the reference defines,
// even if it is named like a builtin. Failing that it is such a class, or the first call that is no wrapper.
func calledFunction(asserts []string, reference string) string {
	defined := map[string]string{}
	for _, m := range pythonDefinition.FindAllStringSubmatch(reference, maxMatches) {
		defined[m[2]+m[3]] = cmp.Or(m[1], "def")
	}
	var class, guess string
	for _, m := range pythonCall.FindAllStringSubmatch(strings.Join(asserts, "\n"), maxMatches) {
		switch name := m[1]; {
		case defined[name] == "def":
			return name
		case defined[name] == "class":
			class = cmp.Or(class, name)
		case !strings.Contains(name, ".") && !slices.Contains(resultWrappers, name):
			guess = cmp.Or(guess, name)
		}
	}
	return cmp.Or(class, guess)
}
