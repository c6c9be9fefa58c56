package datasets

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

// CompileTasks is Compile for the tasks alone, of a job file (which needs no agent) or of a dataset.
func CompileTasks(ctx context.Context, path string, blobs blob.Sink) (Compiled, error) {
	whole, err := filepath.Abs(path)
	text := append(appendQuoted([]byte("agent: nop\ntasks: "), whole), '\n')
	if kind := strings.ToLower(filepath.Ext(path)); kind == ".yaml" || kind == ".yml" {
		text, err = readJobWith(path, "agent", "nop")
	} else if _, missing := os.Stat(path); missing != nil && !strings.ContainsAny(path, "*?[") {
		// Found later, the fault would name a line of the text above, which the user never wrote.
		err = tasks.Position{File: path}.Errorf("%v", explain(missing))
	}
	if err != nil {
		return Compiled{}, err
	}
	job, store, err := parseLocal(ctx, path, text, blobs)
	if err != nil {
		return Compiled{}, err
	}
	job.Name, job.Rollouts, job.Agent, job.Samples = "tasks", 1, tasks.SamplesAgent(), nil
	return compileJob(ctx, job, nil, store)
}

// JobEnvironment reads the environment of a job file that needs no other key, and stores what it names.
func JobEnvironment(ctx context.Context, path string, blobs blob.Sink) (tasks.Environment, error) {
	text, err := readJobWith(path, "agent", "nop", "tasks", "none")
	if err != nil {
		return tasks.Environment{}, err
	}
	job, _, err := parseLocal(ctx, path, text, blobs)
	if err != nil {
		return tasks.Environment{}, err
	}
	return job.ResolveEnvironment()
}

// readJobWith adds the keys that a job file lacks, given with their values in turn, where they move no line.
func readJobWith(path string, pairs ...string) ([]byte, error) {
	_, text, err := readText(path)
	if err != nil {
		return nil, tasks.Position{File: path}.Errorf("%v", explain(err))
	}
	has := tasks.TopKeys(text)
	for pair := range slices.Chunk(pairs, 2) {
		if len(has) == 0 || slices.Contains(has, pair[0]) {
			continue
		}
		if body := bytes.TrimSpace(text); body[len(body)-1] == '}' && body[0] == '{' {
			text = bytes.Replace(text, []byte("{"), fmt.Appendf(nil, "{%s: %s, ", pair[0], pair[1]), 1)
		} else {
			text = fmt.Appendf(bytes.TrimSuffix(text, []byte("\n")), "\n%s: %s\n", pair[0], pair[1])
		}
	}
	return text, nil
}
