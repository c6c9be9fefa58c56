package scoring

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"
)

// ticks lets a test write fences as ´´´.
func ticks(text string) string { return strings.ReplaceAll(text, "´", "`") }

const addFunction = "def add(a, b):\n    return a + b\n"

var plainCode = []string{
	addFunction,
	"    return a + b\n",
	ticks("def add(a, b):\n    \"\"\"Use:\n´´´python\nadd(1, 2)\n´´´\n    \"\"\"\n    return a + b\n"),
	ticks("FENCE = '´´´'\n# as in ´´´python\n" + addFunction),
	"# Adds.\nEND = '</think>'\n" + addFunction,
}

func TestFunctionCode(t *testing.T) {
	cases := map[string]string{
		"Sure! Here's a `\"\"\"` one: ´´´python\n" + addFunction + "´´´":                                     addFunction,
		"´´´python\ndef add(a, b):\n    return 0\n´´´\nNo:\n´´´py\n" + addFunction + "´´´":                   addFunction,
		"´´´bash\npip install x\n´´´\n´´´\n" + addFunction + "´´´\n´´´text\n3\n´´´":                          addFunction,
		"´´´python\ndef add(a, b):\n    return a + b´´´\nDone.":                                              addFunction,
		"1. Write:\n   ´´´python\n   def add(a, b):\n       return a + b\n   ´´´":                            addFunction,
		"    return a + b\n´´´\nIt's done.\n´´´python\nadd(1, 2)\n´´´":                                       "    return a + b\n",
		"´´´python\n    return a + b\n´´´\n´´´python\nprint(add(1, 2))\n´´´":                                 "    return a + b\n",
		"´´´python\nimport math\n´´´\n´´´python\ndef add(a, b): return math.fsum([a, b])\n´´´":               "import math\n\ndef add(a, b): return math.fsum([a, b])\n",
		"´´´python\ndef add(a, b): return a + b\n´´´\n´´´python\na = 1\nprint(add(a, input()))\n´´´":         "def add(a, b): return a + b\n",
		"Let me think.\n´´´python\ndef add(a, b): return 0\n´´´\n</think>\n´´´python\n    return a + b\n´´´": "    return a + b\n",
		"<think>\n´´´python\n" + addFunction + "´´´":                                                         "",
		`[{"role": "assistant", "content": [{"type": "text", "text": "return 1"}]}, {"role": "tool"}]`:       "return 1",
	}
	for _, code := range plainCode {
		cases[code] = code
	}
	for completion, want := range cases {
		if got := functionCode(ticks(completion), "add"); got != want {
			t.Errorf("from %q\n got %q\nwant %q", completion, got, want)
		}
	}
}

func TestProgramCode(t *testing.T) {
	for _, c := range []struct{ completion, language, code, chosen string }{
		{"´´´c++\nint main() {}\n´´´\n´´´sh\n./main < input\n´´´\n´´´\n42\n´´´", "", "int main() {}\n", "cpp"},
		{"´´´python\nprint(input())\n´´´\n´´´python\nprint(solve('1'))\n´´´", "", "print(input())\n", "python"},
		{"´´´python\nprint(1)\n´´´\n´´´go\npackage main\n´´´", "python", "print(1)\n", "python"},
		{"/* Use:\n´´´\n1 2\n´´´\n*/\nint main() {}", "c", "/* Use:\n´´´\n1 2\n´´´\n*/\nint main() {}", "c"},
		{"cat <<'END'\n´´´\nEND\n", "shell", "cat <<'END'\n´´´\nEND\n", "shell"},
	} {
		if code, chosen := programCode(ticks(c.completion), c.language); code != ticks(c.code) || chosen != c.chosen {
			t.Errorf("from %q: got %s %q", c.completion, chosen, code)
		}
	}
}

func TestWrappedCodeComesBack(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(choices ...string) string { return ticks(choices[random.IntN(len(choices))]) }
	for range 1000 {
		code, fence := pick(plainCode...), pick("´´´", "´´´´", "~~~")
		text := pick("", "<think>\n´´´python\ndef add(): return\n´´´\n</think>\n") + pick("", "Here's `add`:\n\n") + fence + pick("", "python", " Python3") + "\n" + code +
			pick("", fence, fence+"\nThat's all.", fence+"\nUse:\n´´´python\nprint(add(1, 2))\n´´´\n")
		if random.IntN(2) == 0 {
			text, code = strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(code, "\n", "\r\n")
		}
		if random.IntN(2) == 0 {
			chat, _ := json.Marshal([]map[string]string{{"role": "user", "content": "def add(): return"}, {"role": "assistant", "content": text}})
			text = string(chat)
		}
		if got := functionCode(text, "add"); got != code {
			t.Fatalf("from %q\n got %q\nwant %q", text, got, code)
		}
	}
}

func FuzzExtractCode(f *testing.F) {
	for _, seed := range append(plainCode, ticks("a ´´´c\n/* '\\"), `[{"role": "assistant", "content": "~~~"}]`) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, completion string) {
		plain := !strings.ContainsAny(completion, "`~<{\uFEFF")
		if code := functionCode(completion, "add"); plain && code != completion {
			t.Errorf("%q became %q", completion, code)
		}
		for _, language := range []string{"", "c", "shell"} {
			code, chosen := programCode(completion, language)
			if _, known := toolchains[chosen]; !known || plain && code != completion {
				t.Errorf("%q became %s %q", completion, chosen, code)
			}
			JavaNames(code)
		}
	})
}
