//go:build linux

package main

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// committedSamples lists the rollouts whose commit returned in a finished child.
func committedSamples(c *child) (samples []int64) {
	for line := range strings.Lines(c.stderr) {
		var sample int64
		if _, err := fmt.Sscanf(line, "committed %d\n", &sample); err == nil {
			samples = append(samples, sample)
		}
	}
	return samples
}

func TestRunSurvivesKillsAtSeededMoments(t *testing.T) {
	t.Parallel()
	p := newProject(t, 3000)
	p.useRanges(100)
	random := rand.New(rand.NewPCG(1, 2))
	madeBy := map[int64]string{}
	patches := map[int64]int{}
	for range 30 {
		patches[random.Int64N(3000)] = 1 << 20
	}
	for round := range 12 {
		tag := fmt.Sprint("run ", round)
		// The last rollout hangs, so that no round can finish before its kill.
		c := p.start(script{Tag: tag, Announce: true, Delay: time.Millisecond, HangFrom: 2999, Patches: patches})
		if c.await("host opened", 1); round%3 == 0 { // while salvaging or starting the servers
			time.Sleep(time.Duration(random.Int64N(int64(300 * time.Millisecond))))
		} else {
			c.await("committed", 1+random.IntN(200))
		}
		for _, sample := range committedSamples(c.signal(syscall.SIGKILL).expect(-1)) {
			if earlier, ok := madeBy[sample]; ok {
				t.Errorf("sample %d, committed by %s, ran again in %s", sample, earlier, tag)
			}
			madeBy[sample] = tag
		}
	}
	p.start(script{Tag: "last"}).expect(0, "Resuming")
	for sample, row := range p.rows(3000) {
		if tag, ok := madeBy[sample]; row.Attempt != 1 || row.Status != tasks.StatusScored || ok && row.Stdout != tag {
			t.Fatalf("sample %d: attempt %d, %s, by %s; committed by %q", sample, row.Attempt, row.Status, row.Stdout, tag)
		}
	}
	if listing := p.listing(); strings.Contains(listing, "_tmp-") {
		t.Errorf("unfinished files are left:\n%s", listing)
	}
}

func TestRunFlushesOnSignalsAndSpendsNoAttempts(t *testing.T) {
	t.Parallel()
	p := newProject(t, 20)
	for i, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM, os.Interrupt} {
		done := 5 + i
		c := p.start(script{HangFrom: int64(done)})
		c.await("hanging", 4)
		c.signal(signal).expect(1, fmt.Sprintf("%d of 20 rollouts are saved", done), "same command", "host closed")
		if p.rows(done); c.stdout.Len() > 0 || !isMissing(filepath.Join(p.out, "_summary.json")) {
			t.Error("an unfinished job has a summary")
		}
	}
	p.start(script{}).expect(0, "Resuming: 7 of 20")
	for _, row := range p.rows(20) {
		if row.Attempt != 1 {
			t.Errorf("sample %d is on attempt %d", row.Sample, row.Attempt)
		}
	}
}

func TestRunResumesFromThePartsAlone(t *testing.T) {
	t.Parallel()
	scribble := func(change func(data []byte) []byte) func(string) error {
		return func(state string) error {
			return filepath.WalkDir(state, func(path string, entry fs.DirEntry, err error) error {
				if err != nil || entry.IsDir() {
					return err
				}
				data, err := os.ReadFile(path)
				if err != nil {
					return err
				}
				return os.WriteFile(path, change(data), 0o600)
			})
		}
	}
	for name, damage := range map[string]func(string) error{
		"lost":        os.RemoveAll,
		"overwritten": scribble(func(data []byte) []byte { return randomBytes(len(data)) }),
		"truncated":   scribble(func(data []byte) []byte { return data[:len(data)*2/3] }),
	} {
		t.Run(name, func(t *testing.T) {
			p := newProject(t, 40)
			p.useRanges(10)
			c := p.start(script{Tag: "first", HangFrom: 15})
			c.await("hanging", 4)
			eventually(t, "a part", func() bool { return len(p.parts()) > 0 })
			c.signal(syscall.SIGKILL).expect(-1)
			p.must(damage(filepath.Join(p.out, stateName)))
			p.start(script{Tag: "second"}).expect(0, "Resuming")
			if rows := p.rows(40); rows[0].Stdout != "first" || rows[39].Stdout != "second" {
				t.Error("a published row was replaced")
			}
		})
	}
}

func TestRunFailsClearlyWhenWritesDoAndLosesNothing(t *testing.T) {
	t.Parallel()
	p := newProject(t, 40)
	patches := map[int64]int{}
	for sample := range int64(40) {
		patches[sample] = 300 << 10
	}
	c := p.start(script{Tag: "first", Announce: true, Patches: patches, FileLimit: 5 << 20}).expect(1, "file too large", "same command")
	p.start(script{Tag: "second"}).expect(0)
	rows, committed := p.rows(40), committedSamples(c)
	if len(committed) == 0 {
		t.Error("the limit struck before any commit")
	}
	for _, sample := range committed {
		if rows[sample].Stdout != "first" {
			t.Errorf("the committed result of sample %d was lost", sample)
		}
	}
}

func TestRetryRunsOnlyWhatWasNotScored(t *testing.T) {
	t.Parallel()
	p := newProject(t, 300)
	p.useRanges(128)
	p.start(script{Tag: "first", Faults: map[int64]int64{5: 3, 130: 3, 299: 3}}).expect(1)
	before := p.rows(300)

	killed := p.start(script{HangFrom: 1}, "--retry")
	killed.await("hanging", 3)
	p.must(killed.cmd.Process.Kill())
	_ = killed.cmd.Wait()
	p.start(script{Tag: "second", Faults: map[int64]int64{130: 3}}).expect(1) // resumes the retry
	p.start(script{Tag: "third"}, "--retry").expect(0, "Running again the 1 ")
	p.start(script{Tag: "fourth"}, "--retry").expect(0, "already finished")

	for sample, row := range p.rows(300) {
		if want, again := map[int64]string{5: "second", 130: "third", 299: "second"}[sample]; again && row.Stdout != want {
			t.Errorf("sample %d is from the %s run", sample, row.Stdout)
		} else if !again && !reflect.DeepEqual(row, before[sample]) {
			t.Errorf("the scored sample %d changed to %+v", sample, row)
		}
	}
}
