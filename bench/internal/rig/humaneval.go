package rig

import (
	"compress/gzip"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

var problemsFile = flag.String("problems", "../shared/data/HumanEval.jsonl.gz", "the HumanEval `file`")

// Problem is a row of HumanEval.
type Problem struct {
	ID         string `json:"task_id"`
	Prompt     string `json:"prompt"`
	Solution   string `json:"canonical_solution"`
	Test       string `json:"test"`
	EntryPoint string `json:"entry_point"`
}

// HumanEval reads the problems, and returns their file's absolute path too.
func HumanEval() (problems []Problem, path string, err error) {
	if path, err = filepath.Abs(*problemsFile); err != nil {
		return nil, "", err
	}
	packed, err := os.Open(path)
	if err != nil {
		return nil, "", fmt.Errorf("%w; give -problems the HumanEval.jsonl.gz of OpenAI's human-eval", err)
	}
	defer func() { _ = packed.Close() }()
	text, err := gzip.NewReader(packed)
	if err != nil {
		return nil, "", fmt.Errorf("read %s: %w", path, err)
	}
	for rows := json.NewDecoder(text); ; {
		var problem Problem
		if err := rows.Decode(&problem); err == io.EOF && len(problems) > 0 {
			return problems, path, nil
		} else if err != nil {
			return nil, "", fmt.Errorf("read %s: %w", path, err)
		}
		problems = append(problems, problem)
	}
}

// Rollout grades the reference solution.
func (p Problem) Rollout() tasks.Rollout {
	return tasks.Rollout{Agent: new(tasks.SamplesAgent()), Completion: p.Solution, Task: &tasks.Task{
		ID: p.ID, Environment: DefaultEnvironment(),
		Score: tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: p.EntryPoint, Prelude: p.Prompt, Tests: p.Test,
			CPUTime: 3 * time.Second, WallTime: time.Minute,
		},
	}}
}
