package scoring

import (
	_ "embed"
	"regexp"
)

// Where a program is built and run. Only caseDir is the program's to write.
const (
	stdioDir   = "/rollfarm-stdio"
	programDir = stdioDir + "/program"
	caseDir    = stdioDir + "/case"
	inputFile  = stdioDir + "/input"
)

//go:embed harness/stdio.py
var pythonStarter string

// toolchain is how a language is run. Its commands are shell.
type toolchain struct {
	// source is the file's name, and compile turns it into files in out/.
	source, compile string
	// run finds those files, or else the source, in $0. It is empty for Python.
	run string
	// trivial is a program that a sound toolchain runs to a clean end.
	trivial string
}

const runBinary = `"$0/main"`

var toolchains = map[string]toolchain{
	"python": {source: "main.py", trivial: "import colorsys\n"},
	"c": {
		source: "main.c", compile: `"$(command -v gcc || echo cc)" -O2 -o out/main main.c -lm -pthread`, run: runBinary,
		trivial: "#include <stdio.h>\nint main(void) { return 0; }\n",
	},
	"cpp": {
		source: "main.cpp", run: runBinary, trivial: "#include <cstdio>\nint main() {}\n",
		compile: `cxx=$(command -v g++ || echo c++); std=gnu++20
			"$cxx" -std=$std -E -x c++ /dev/null > /dev/null 2>&1 || std=gnu++17
			"$cxx" -std=$std -O2 -o out/main main.cpp -pthread`,
	},
	"go": {
		source: "main.go", compile: `PATH=$PATH:/usr/local/go/bin GOTOOLCHAIN=local go build -o out/main main.go`, run: runBinary,
		trivial: "package main\n\nfunc main() {}\n",
	},
	"rust": {
		source: "main.rs", compile: `PATH=$PATH:$HOME/.cargo/bin rustc --edition 2021 -O -C strip=symbols -o out/main main.rs`, run: runBinary,
		trivial: "fn main() {}\n",
	},
	"java": {
		source:  "Main.java",
		compile: `javac -J-XX:+UseSerialGC -J-XX:TieredStopAtLevel=1 -encoding UTF-8 -d out ./*.java`,
		run:     `java -XX:+UseSerialGC -XX:-UsePerfData -XX:MaxRAMPercentage=75 -Xss256m -Dfile.encoding=UTF-8 -cp "$0" "$1"`,
		trivial: "class Main { public static void main(String[] a) {} }\n",
	},
	"javascript": {source: "main.js", run: `node --stack-size=65500 "$0/main.js"`, trivial: "\n"},
	"shell":      {source: "main.sh", run: `"$(command -v bash || echo sh)" "$0/main.sh"`, trivial: "\n"},
}

var (
	javaNoise   = regexp.MustCompile(`(?s)//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'`)
	javaOutline = regexp.MustCompile(`[{}]|(public\s+(?:\w+\s+)??)?\b(?:class|interface|enum|record)\s+(\w{1,100})\b|\bvoid\s+main\s*\(`)
	javaPackage = regexp.MustCompile(`(?m)^\s*package\s+([\w.]{1,200})\s*;`)
)

// JavaNames returns the name that javac wants for the file, and the class that has main.
func JavaNames(code string) (file, class string) {
	code = javaNoise.ReplaceAllString(code, " ")
	file, class = "Main", "Main"
	depth, current := 0, class
	for _, m := range javaOutline.FindAllStringSubmatch(code, -1) {
		switch {
		case m[0] == "{":
			depth++
		case m[0] == "}":
			depth--
		case m[2] == "" && depth == 1:
			class = current
		case m[2] != "" && depth == 0:
			if current = m[2]; m[1] != "" {
				file = current
			}
		}
	}
	if m := javaPackage.FindStringSubmatch(code); m != nil {
		class = m[1] + "." + class
	}
	return file + ".java", class
}
