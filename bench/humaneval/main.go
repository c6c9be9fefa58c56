// Command humaneval grades HumanEval's reference solutions with `rollfarm run`
// and with OpenAI's harness, turn by turn, each from its start to its exit.
package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	problems = flag.String("problems", "../shared/data/HumanEval.jsonl.gz", "the HumanEval `file`")
	python   = flag.String("python", "python3", "a Python that can import human_eval")
	program  = flag.String("rollfarm", "bin/rollfarm", "the program to measure")
	runtime  = flag.String("runtime", "namespace", "its runtime")
	copies   = flag.Int("copies", 31, "samples for each problem")
	rounds   = flag.Int("rounds", 3, "how often to measure each")
	workers  = flag.String("workers", "2,4,8", "worker counts to try for the harness")
)

// contender grades the samples, and fails unless all of them pass.
type contender struct {
	name  string
	grade func() error
	rates []float64
}

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if *problems, err = filepath.Abs(*problems); err != nil {
		return err
	}
	samples := filepath.Join(dir, "samples.jsonl")
	total, err := writeSamples(samples)
	if err != nil {
		return err
	}
	// Images are built once for good, so that is no part of a job's time.
	if err := rollfarm(dir, fmt.Sprintf("tasks: {from: %q, limit: 1}\nagent: oracle\n", *problems), 1); err != nil {
		return err
	}
	job := fmt.Sprintf("tasks: {from: %q}\nagent: {samples: %q}\n", *problems, samples)
	all := []*contender{{name: "rollfarm on " + *runtime, grade: func() error { return rollfarm(dir, job, total) }}}
	if exec.Command(*python, "-c", "import human_eval.evaluation").Run() != nil {
		fmt.Printf("%s cannot import human_eval, so OpenAI's harness is not measured\n", *python)
	} else {
		for count := range strings.SplitSeq(*workers, ",") {
			all = append(all, &contender{name: "human-eval, " + count + " workers", grade: func() error { return harness(samples, count) }})
		}
	}
	for range max(1, *rounds) {
		for _, c := range all {
			start := time.Now()
			if err := c.grade(); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			c.rates = append(c.rates, float64(total)/time.Since(start).Seconds())
		}
	}
	report(all, total)
	return nil
}

func report(all []*contender, total int) {
	var medians []float64
	for _, c := range all {
		slices.Sort(c.rates)
		medians = append(medians, c.rates[len(c.rates)/2])
		fmt.Printf("%-24s median %.1f a second, from %.1f to %.1f, in %d runs of %d samples\n",
			c.name, medians[len(medians)-1], c.rates[0], c.rates[len(c.rates)-1], len(c.rates), total)
	}
	if len(medians) > 1 {
		fmt.Printf("rollfarm runs at %.2f times the harness's best rate\n", medians[0]/slices.Max(medians[1:]))
	}
}

func writeSamples(path string) (total int, err error) {
	packed, err := os.ReadFile(*problems)
	if err != nil {
		return 0, err
	}
	text, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return 0, err
	}
	var samples bytes.Buffer
	for rows := json.NewDecoder(text); ; total += *copies {
		var row map[string]string
		if err := rows.Decode(&row); err == io.EOF {
			return total, os.WriteFile(path, samples.Bytes(), 0o644)
		} else if err != nil {
			return 0, err
		}
		line, _ := json.Marshal(map[string]string{"task_id": row["task_id"], "completion": row["canonical_solution"]})
		samples.Write(bytes.Repeat(append(line, '\n'), *copies))
	}
}

func rollfarm(dir, job string, total int) error {
	path, out := filepath.Join(dir, "job.yaml"), filepath.Join(dir, "out")
	if err := errors.Join(os.RemoveAll(out), os.WriteFile(path, []byte(job), 0o644)); err != nil {
		return err
	}
	printed, err := output(exec.Command(*program, "run", path, "--out", out, "--runtime", *runtime, "--json"))
	if err != nil {
		return err
	}
	var summary struct{ Verdicts map[string]int }
	if err := json.Unmarshal(printed, &summary); err != nil || summary.Verdicts["passed"] != total {
		return fmt.Errorf("not all %d samples passed: %s", total, printed)
	}
	return nil
}

func harness(samples, workers string) error {
	printed, err := output(exec.Command(*python, "-c", `
import sys
from human_eval.evaluation import evaluate_functional_correctness as evaluate
print(float(evaluate(sys.argv[1], [1], int(sys.argv[2]), 3.0, sys.argv[3])["pass@1"]))`, samples, workers, *problems))
	if err != nil {
		return err
	}
	words := strings.Fields(string(printed))
	if share, _ := strconv.ParseFloat(words[len(words)-1], 64); share != 1 {
		return fmt.Errorf("not all samples passed: %s", printed)
	}
	return nil
}

func output(cmd *exec.Cmd) ([]byte, error) {
	printed, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, exit.Stderr)
	}
	return printed, err
}
