// Command read measures `rollfarm validate` on a large dataset, with a sample for each task, in each container.
package main

import (
	"bufio"
	"compress/gzip"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/parquet-go/parquet-go"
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
	program    = flag.String("rollfarm", "bin/rollfarm", "the program to measure")
	rows       = flag.Int("rows", 1_000_000, "how many tasks, and samples")
	containers = flag.String("containers", "jsonl,jsonl.gz,json,keyed.json,csv,parquet", "which to measure")
	generate   = flag.String("generate", "", "only write the first container's files, into this folder")
)

func main() {
	flag.Parse()
	if *generate != "" {
		if err := writeJob(*generate, strings.Split(*containers, ",")[0]); err != nil {
			log.Fatal(err)
		}
		return
	}
	fmt.Printf("%d tasks and as many samples\n%-11s %9s %9s %7s %7s  %s\n", *rows, "container", "files", "peak RSS", "wall", "CPU", "digest")
	for container := range strings.SplitSeq(*containers, ",") {
		if err := measure(container); err != nil {
			log.Fatalf("%s: %v", container, err)
		}
	}
}

func measure(container string) (err error) {
	dir, err := os.MkdirTemp("", "rollfarm-bench-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	// A child's peak RSS starts at its parent's, so the files are written by another process.
	if out, err := exec.Command(os.Args[0], "-generate", dir, "-containers", container, "-rows", fmt.Sprint(*rows)).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	var size int64
	for _, name := range []string{"tasks.", "samples."} {
		info, err := os.Stat(filepath.Join(dir, name+container))
		if err != nil {
			return err
		}
		size += info.Size()
	}
	validate, start := exec.Command(*program, "validate", "--json", filepath.Join(dir, "job.yaml")), time.Now()
	validate.Stderr = os.Stderr
	out, err := validate.Output()
	if err != nil {
		return err
	}
	var report struct {
		Rollouts int
		Digest   string
	}
	if err := json.Unmarshal(out, &report); err != nil || report.Rollouts != *rows {
		return fmt.Errorf("want %d rollouts, got %s", *rows, out)
	}
	state := validate.ProcessState
	fmt.Printf("%-11s %5d MiB %5d MiB %6.1fs %6.1fs  %.15s\n", container, size>>20, state.SysUsage().(*syscall.Rusage).Maxrss>>10,
		time.Since(start).Seconds(), (state.UserTime() + state.SystemTime()).Seconds(), report.Digest)
	return nil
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
