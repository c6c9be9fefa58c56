package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/rollfarm/rollfarm/tasks"
)

const eraseLine = "\r\x1b[K"

// progress writes notices, and a bar that stays below them. Off a terminal the
// bar is a plain line now and then. It is safe for concurrent use.
type progress struct {
	out io.Writer
	// width returns the terminal's columns, and is nil if out is no terminal.
	width func() int

	mu      sync.Mutex
	total   int64
	ranges  map[int64]tasks.Counts // nil while no bar is shown
	resumed int64
	began   time.Time
}

func newProgress(out io.Writer) *progress {
	p := &progress{out: out}
	if f, ok := out.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" {
		p.width = func() int {
			if columns, _, err := term.GetSize(int(f.Fd())); err == nil && columns > 0 {
				return columns
			}
			return 80
		}
	}
	return p
}

func (p *progress) notice(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	text = harmless(strings.TrimRight(text, "\n")) + "\n"
	if p.width != nil && p.ranges != nil {
		text = eraseLine + text + p.bar()
	}
	_, _ = io.WriteString(p.out, text)
}

func (p *progress) update(first int64, counts tasks.Counts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ranges != nil {
		p.ranges[first] = counts
	}
}

// show draws progress, starting from the given counts, until stop is called.
func (p *progress) show(total int64, ranges map[int64]tasks.Counts) (stop func()) {
	p.mu.Lock()
	p.total, p.ranges, p.began = total, maps.Clone(ranges), time.Now()
	p.resumed = p.counts().Rows
	p.mu.Unlock()
	done, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			p.draw(false)
			wait := 100 * time.Millisecond
			if p.width == nil { // less often as the job goes on, to keep logs short
				wait = min(max(2*time.Second, time.Since(p.began)/10), time.Minute)
			}
			select {
			case <-time.After(wait):
			case <-done:
				p.draw(true)
				return
			}
		}
	}()
	return func() {
		close(done)
		<-stopped
	}
}

func (p *progress) draw(last bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var text string
	if p.width != nil {
		text = eraseLine + p.bar()
	} else {
		text = p.line(p.counts())
	}
	if last || p.width == nil {
		text += "\n"
	}
	if last {
		p.ranges = nil
	}
	_, _ = io.WriteString(p.out, text)
}

func (p *progress) counts() (sum tasks.Counts) {
	for _, counts := range p.ranges {
		sum.Merge(counts)
	}
	return sum
}

func (p *progress) line(c tasks.Counts) string {
	line := fmt.Sprintf("%d/%d rollouts, %d passed", c.Rows, p.total, c.Passed)
	if c.Rows > c.Scored {
		line += fmt.Sprintf(", %d unscored", c.Rows-c.Scored)
	}
	if c.Rows > p.resumed {
		rate := float64(c.Rows-p.resumed) / time.Since(p.began).Seconds()
		if rate < 0.1 {
			line += fmt.Sprintf(", %.1f/h", rate*3600)
		} else {
			line += fmt.Sprintf(", %.1f/s", rate)
		}
		if c.Rows < p.total {
			line += fmt.Sprintf(", %s left", time.Duration(min(float64(p.total-c.Rows)/rate+1, 1e9))*time.Second)
		}
	}
	return line
}

// bar never fills the last column, since a line that wraps cannot be erased.
func (p *progress) bar() string {
	c, room := p.counts(), p.width()-1
	line := p.line(c)
	if cells := min(24, room-len(line)-len("[] ")); cells >= 5 {
		full := int(int64(cells) * c.Rows / max(1, p.total))
		return "[" + strings.Repeat("=", full) + strings.Repeat(" ", cells-full) + "] " + line
	}
	return line[:min(len(line), room)]
}
