package lane

import (
	_ "embed"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/scoring"
)

//go:embed start.py
var pythonStarter string

// toolPath adds where official images keep the tools that they leave off PATH.
const toolPath = `PATH=$PATH:/usr/local/go/bin:$HOME/.cargo/bin; export PATH GOTOOLCHAIN=local; `

// language is how code is run. Its commands are shell, with the source's name in $0 and its class in $1.
type language struct {
	// tool is the program that the image must have.
	tool, source string
	compile, run string
}

var languages = map[string]language{
	"python":        {tool: "python3", source: "main.py", run: `python3 "$0"`},
	"python2":       {tool: "python2", source: "main.py", run: `python2 "$0"`},
	"pytest":        {tool: "pytest", source: "test_main.py", run: `pytest "$0"`},
	"bash":          {tool: "bash", source: "main.sh", run: `bash "$0"`},
	"cpp":           {tool: "g++", source: "main.cpp", compile: `g++ -std=gnu++17 -O2 -o main "$0" -pthread`, run: "./main"},
	"go":            {tool: "go", source: "main.go", compile: `go build -o main "$0"`, run: "./main"},
	"go_test":       {tool: "go", source: "main_test.go", run: `go test "$0"`},
	"rust":          {tool: "rustc", source: "main.rs", compile: `rustc --edition 2021 -o main "$0"`, run: "./main"},
	"java":          {tool: "javac", source: "Main.java", compile: `javac -J-XX:+UseSerialGC -J-XX:TieredStopAtLevel=1 -encoding UTF-8 -cp '.:*' -d . "$0"`, run: `java -ea -XX:+UseSerialGC -XX:-UsePerfData -XX:MaxRAMPercentage=75 -Dfile.encoding=UTF-8 -cp '.:*' "$1"`},
	"nodejs":        {tool: "node", source: "main.js", run: `node "$0"`},
	"typescript":    {tool: "tsx", source: "main.ts", run: `tsx "$0"`},
	"php":           {tool: "php", source: "main.php", run: `php -f "$0"`},
	"sql":           {tool: "sqlite3", source: "main.sql", run: `sqlite3 -bail :memory: ".read $0"`},
	"lua":           {tool: "lua", source: "main.lua", run: `lua "$0"`},
	"R":             {tool: "Rscript", source: "main.R", run: `Rscript "$0"`},
	"perl":          {tool: "perl", source: "main.pl", run: `perl "$0"`},
	"ruby":          {tool: "ruby", source: "main.rb", run: `ruby "$0"`},
	"julia":         {tool: "julia", source: "main.jl", run: `julia "$0"`},
	"racket":        {tool: "racket", source: "main.rkt", run: `racket "$0"`},
	"kotlin_script": {tool: "kotlin", source: "main.kts", run: `kotlin "$0"`},
	"D_ut":          {tool: "dmd", source: "main.d", compile: `dmd -unittest -of=main "$0"`, run: "./main"},
	"scala":         {tool: "scalac", source: "main.scala", compile: `scalac "$0"`, run: `scala -cp . "$1"`},
	"swift":         {tool: "swiftc", source: "main.swift", compile: `swiftc -o main "$0"`, run: "./main"},
	"verilog":       {tool: "iverilog", source: "main.sv", compile: `iverilog -g2012 -s tb -o main.vvp "$0"`, run: "vvp -n main.vvp"},
}

var (
	aliases     = map[string]string{"js": "nodejs", "ts": "typescript"}
	scalaObject = regexp.MustCompile(`\bobject\s+(\w{1,100})`)
)

// fit returns the code as it is saved, and the class that has its main.
func (l *language) fit(code string) (text, class string) {
	switch l.tool {
	case "javac":
		l.source, class = scoring.JavaNames(code)
	case "scalac":
		if m := scalaObject.FindStringSubmatch(code); m != nil {
			class = m[1]
		}
	case "php":
		if !strings.Contains(code, "<?php") {
			code = "<?php\n" + code
		}
	}
	return code, class
}
