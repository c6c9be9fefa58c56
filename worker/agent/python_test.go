package agent

import (
	"slices"
	"testing"
)

func TestOnlyPlainPythonStartsWarm(t *testing.T) {
	for command, want := range map[string][]string{
		"python3 a.py x\n":                {"a.py", "x"},
		`/usr/bin/python3 -m a.b '' c\ d`: {"-m", "a.b", "", "c d"},
		"python -c 'print($x); y\nz'":     {"-c", "print($x); y\nz"},
		`python3 -c "a\"b\n\$"`:           {"-c", `a"b\n$`},
		"python3 a.py \\\n --n=1":         {"a.py", "--n=1"},
		"python3":                         nil, "python3 -c": nil, "python3 -u a.py": nil, "python2 a.py": nil, "A=/python3 a.py": nil,
		"python3 a.py > b": nil, "python3 a.py; ls": nil, "python3 a.py\nls": nil, `python3 "$A"`: nil,
		"python3 *.py": nil, "python3 ~/a.py": nil, "python3 'a.py": nil, "python3 a.py # note": nil, "python3 `a`": nil,
	} {
		var got []string
		if python := warmPython(command, 7); python != nil {
			got = python.Args
			if python.Seed != 7 || python.Interpreter == "" {
				t.Errorf("%q: %+v lacks its seed or interpreter", command, python)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%q runs warm as %q, want %q", command, got, want)
		}
	}
}

func TestInterpreter(t *testing.T) {
	for script, want := range map[string][]string{
		"echo":                            {"sh"},
		"#!/bin/bash\r\necho":             {"/bin/bash"},
		"#! /usr/bin/env -S python3 -u\n": {"/usr/bin/env", "-S python3 -u"},
	} {
		if got := interpreter(script); !slices.Equal(got, want) {
			t.Errorf("%q runs under %q, want %q", script, got, want)
		}
	}
}
