package complaint

import (
	"strings"
	"testing"
)

const traceback = "Traceback (most recent call last):\n  File \"/w/run.py\", line 1\n  File \"/w/stub.py\", line 2\n"

var outputs = map[string]Complaint{
	"sh: 1: pytset: not found":                                                                    {Kind: NoProgram, Name: "pytset"},
	"sh: 1: exec: ./a.sh: not found":                                                              {Kind: NoProgram, Name: "./a.sh"},
	"sh: 1: ./a.sh: Permission denied":                                                            {Kind: NoProgram, Name: "./a.sh"},
	"bash: a.sh: No such file or directory":                                                       {Kind: NoProgram, Name: "./a.sh"},
	"sh: 0: cannot open a: No such file":                                                          {Kind: NoProgram, Name: "./a"},
	"timeout: failed to run command ‘./a.out’: No such file or directory":                         {Kind: NoProgram, Name: "./a.out"},
	"python3: can't open file '/w/a.py': [Errno 2] No such file":                                  {Kind: NoProgram, Name: "/w/a.py"},
	"/tests/test.sh: line 3: uv: command not found":                                               {Kind: NoProgram, Name: "uv", In: "/tests/test.sh"},
	"sh: 1: /agent/run: Argument list too long":                                                   {Kind: TooLong, Name: "/agent/run"},
	"/usr/bin/python3: No module named pytest":                                                    {Kind: NoModule, Name: "pytest"},
	traceback + "ModuleNotFoundError: No module named 'a.b'":                                      {Kind: NoModule, Name: "a.b", In: "/w/stub.py"},
	traceback + "FileNotFoundError: [Errno 2] No such file or directory: 'out'":                   {Kind: NoFile, Name: "out", In: "/w/stub.py"},
	traceback + "AssertionError":                                                                  {Kind: Assertion, In: "/w/stub.py"},
	traceback + "ZeroDivisionError: division by zero":                                             {Kind: Exception, Name: "ZeroDivisionError", In: "/w/stub.py"},
	"  File \"/w/a.py\", line 1\n    def (\n        ^\nSyntaxError: invalid syntax":               {Kind: BadSyntax, In: "/w/a.py"},
	"cmp: answer: No such file or directory":                                                      {Kind: NoFile, Name: "answer"},
	"curl: (6) Could not resolve host: example.org":                                               {Kind: NoNetwork},
	"ERROR: usage: pytest [options]\npytest: error: unrecognized arguments: --x\n  inifile: None": {Kind: BadUsage},
	"ERROR: file or directory not found: a.py\n\nno tests ran in 0.00s":                           {Kind: BadUsage, Name: "a.py"},
	"test_a.py:1: in <module>\nE   ModuleNotFoundError: No module named 'a'\n1 error in 0.1s":     {Kind: NoModule, Name: "a", In: "test_a.py"},

	"E   ModuleNotFoundError: No module named 'a'\n1 passed, 1 error in 0.1s": {},
	"sh: 1: optional: not found\nwrong answer":                                {},
	"": {},
}

func TestRead(t *testing.T) {
	for output, want := range outputs {
		got := Read(output, 1)
		if want.Line = got.Line; got != want || (got.Kind == None) != (got.Line == "") {
			t.Errorf("%q gives %+v, want %+v", output, got, want)
		}
	}
	if got := Read("sh: 1: uv: not found\ncleaning up", 127); got.Name != "uv" {
		t.Errorf("exit status 127 gives %+v", got)
	}
}

func FuzzRead(f *testing.F) {
	for output := range outputs {
		f.Add(output, 127)
	}
	f.Fuzz(func(t *testing.T, output string, code int) {
		if c := Read(output, code); !strings.Contains(output, strings.TrimPrefix(c.Name, "./")) || !strings.Contains(output, c.In) {
			t.Errorf("%+v is not in the output", c)
		}
	})
}
