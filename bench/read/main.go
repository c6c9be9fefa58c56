// Command read measures `rollfarm validate` on a large dataset, with a sample for each task, in each container.
package main

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

type task struct {
	ID       string `json:"task_id" parquet:"task_id"`
	Question string `json:"question" parquet:"question"`
	Answer   string `json:"answer" parquet:"answer"`
}

type sample struct {
	ID         string `json:"task_id" parquet:"task_id"`
	Completion string `json:"completion" parquet:"completion"`
}

type row interface{ cells() []string }

func (t task) cells() []string   { return []string{t.ID, t.Question, t.Answer} }
func (s sample) cells() []string { return []string{s.ID, s.Completion} }

var (
	rows       = flag.Int("rows", 1_000_000, "how many tasks, and samples")
	containers = flag.String("containers", "jsonl,jsonl.gz,json,keyed.json,csv,parquet", "which to measure")
	generate   = flag.String("generate", "", "only write the first container's files, into this folder")
)

var titles = map[string]string{
	"jsonl": "JSON Lines", "jsonl.gz": "JSON Lines, gzipped", "json": "JSON array", "keyed.json": "JSON keyed by id", "csv": "CSV", "parquet": "Parquet",
}

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) error {
	names := strings.Split(*containers, ",")
	for _, container := range names {
		if titles[container] == "" {
			return fmt.Errorf("there is no container %q; -help lists them", container)
		}
	}
	if *generate != "" {
		return writeJob(*generate, names[0])
	}
	table := figure.Table{Name: "read", Header: []string{"Container", "Peak memory", "CPU time"}}
	for _, container := range names {
		usage, err := measure(ctx, filepath.Join(scratch, container), container)
		if err != nil {
			return fmt.Errorf("%s: %w", container, err)
		}
		table.Rows = append(table.Rows, []string{titles[container], fmt.Sprintf("%d MiB", usage.PeakMemory>>20), figure.Number(usage.CPU.Seconds()) + " s"})
	}
	return figure.Publish(table)
}

func measure(ctx context.Context, dir, container string) (usage rig.Usage, err error) {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return usage, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	// A child's peak RSS starts at its parent's, so the files are written by another process.
	if _, _, err := rig.Output(rig.Command(ctx, os.Args[0], "-generate", dir, "-containers", container, "-rows", fmt.Sprint(*rows))); err != nil {
		return usage, err
	}
	printed, usage, err := rig.Output(rig.Command(ctx, *rig.Program, "validate", "--json", filepath.Join(dir, "job.yaml")))
	if err != nil {
		return usage, err
	}
	var report struct{ Rollouts int }
	if err := json.Unmarshal(printed, &report); err != nil || report.Rollouts != *rows {
		return usage, fmt.Errorf("want %d rollouts, got %s", *rows, printed)
	}
	return usage, nil
}

func writeJob(dir, container string) error {
	return errors.Join(
		os.WriteFile(dir+"/job.yaml", fmt.Appendf(nil, "tasks: tasks.%s\nagent: {samples: samples.%[1]s}\n", container), 0o644),
		write(dir+"/tasks."+container, "task_id,question,answer", func(i int) task {
			return task{fmt.Sprint("sums/", i), fmt.Sprintf("A farm has %d hens and buys %d more. How many hens does it have now?", i, i%97),
				fmt.Sprintf("Add the new hens to the old. #### %d", i+i%97)}
		}),
		// In the opposite order, so that none can be used as it is read.
		write(dir+"/samples."+container, "task_id,completion", func(i int) sample {
			return sample{fmt.Sprint("sums/", *rows-1-i), fmt.Sprintf("Counting them all gives %d hens.", i)}
		}))
}

func write[T row](path, header string, at func(int) T) (err error) {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	var sink io.Writer = file
	if strings.HasSuffix(path, ".gz") {
		packed, _ := gzip.NewWriterLevel(file, gzip.BestSpeed) // the level is valid
		defer func() { err = errors.Join(err, packed.Close()) }()
		sink = packed
	}
	if strings.HasSuffix(path, ".parquet") { // as one row group
		w := parquet.NewGenericWriter[T](sink, parquet.Compression(&parquet.Snappy), parquet.PageBufferSize(1<<20))
		for i := 0; i < *rows && err == nil; i++ {
			_, err = w.Write([]T{at(i)})
		}
		return errors.Join(err, w.Close())
	}
	before, between, after := "", "\n", "\n"
	encode := func(r T) string {
		data, _ := json.Marshal(r) // it has only strings
		return string(data)
	}
	switch plain := encode; {
	case strings.HasSuffix(path, ".keyed.json"):
		before, between, after = "{", ",", "}"
		encode = func(r T) string { return `"` + r.cells()[0] + `":` + plain(r) }
	case strings.HasSuffix(path, ".json"):
		before, between, after = "[", ",", "]"
	case strings.HasSuffix(path, ".csv"):
		before = header + "\n"
		encode = func(r T) string { return strings.Join(r.cells(), ",") }
	}
	w := bufio.NewWriter(sink)
	for i := range *rows {
		_, _ = w.WriteString(before + encode(at(i))) // Flush reports any error
		before = between
	}
	_, _ = w.WriteString(after)
	return w.Flush()
}
