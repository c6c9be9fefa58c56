package lane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// MaxProgram bounds a request to run code.
	MaxProgram = maxItemBytes
	// grace is how long after its two limits a program must be answered. verl waits for 10 s.
	grace = 8 * time.Second
)

// RunCodeRequest is SandboxFusion's. Like that server, the farm passes over other keys.
type RunCodeRequest struct {
	Code           *string           `json:"code"`
	Language       string            `json:"language"`
	CompileTimeout float64           `json:"compile_timeout,omitempty" default:"10"`
	RunTimeout     float64           `json:"run_timeout,omitempty" default:"10"`
	MemoryLimit    float64           `json:"memory_limit_MB,omitempty" default:"-1"`
	Stdin          string            `json:"stdin,omitempty"`
	Files          map[string][]byte `json:"files,omitempty"`
	FetchFiles     []string          `json:"fetch_files,omitempty"`
}

func (r *RunCodeRequest) program() (p lanewire.Program, err error) {
	switch {
	case r.Code == nil:
		return p, invalid("it has no code; add it")
	case !slices.Contains(lanewire.Languages, r.Language):
		return p, invalid("language: %.40q is unknown; %s", r.Language, tasks.Advise(r.Language, lanewire.Languages))
	case len(r.Files)+len(r.FetchFiles) > 10_000:
		return p, invalid("it names more than 10000 files; send an archive")
	}
	limit := func(seconds float64) time.Duration {
		return time.Duration(min(max(seconds, 0.001), 24*3600) * float64(time.Second))
	}
	p = lanewire.Program{
		Language: r.Language, Code: *r.Code, Stdin: r.Stdin, Files: r.Files, Fetch: r.FetchFiles,
		CompileTime: limit(r.CompileTimeout), RunTime: limit(r.RunTimeout), Memory: int64(min(max(r.MemoryLimit, 0), 1<<30) * (1 << 20)),
	}
	names := slices.Clone(p.Fetch)
	for name, content := range p.Files {
		if content == nil {
			delete(p.Files, name)
		} else if names = append(names, name); path.Clean("/"+name) == "/" {
			return p, invalid("files: %.100q is not a file's path", name)
		}
	}
	if i := slices.IndexFunc(names, func(name string) bool { return len(name) > 4000 || strings.ContainsRune(name, 0) }); i >= 0 {
		return p, invalid("%.100q is not a file's path", names[i])
	}
	return p, nil
}

// RunCode runs a RunCodeRequest, and passes a lanewire.Outcome as JSON to answer. It fails in time for the caller to try again.
func (l *Lane) RunCode(ctx context.Context, who access.Principal, body io.Reader, answer func(Result)) error {
	began := time.Now()
	t, err := l.backlog.open(who.User)
	if err != nil {
		return err
	}
	defer t.close()
	kept, err := l.receive(t, body)
	if err != nil {
		return err
	}
	defer kept.Close()
	message, patience, err := l.readProgram(ctx, who.User, kept, t)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, began.Add(patience))
	defer cancel()

	e := l.newErrand(newParty(who), l.config.RunCode.Isolation, "")
	var at *slot
	var outcome span
	if err = l.awaitWorker(ctx, e.isolation); err == nil {
		at, err = e.take(ctx)
	}
	if err == nil {
		keep := func(text io.Reader, size int64) (err error) {
			outcome, err = kept.Add(func(w io.Writer) error {
				_, err := io.CopyN(w, text, size)
				return err
			})
			if err != nil {
				return brokeOff(err)
			}
			return nil
		}
		err = e.run(ctx, at, func(worker string) error {
			return e.post(ctx, worker, lanewire.RunPath, scratch.Reread(message), message.Size(), keep)
		})
	}
	if err == nil {
		answer(Result{Size: outcome.Size(), Reader: outcome})
	} else if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("the program did not end within %v, since the workers are busy or still build its environment", patience)
	}
	return err
}

// readProgram adds to a spool that holds a request what a worker is to be sent.
func (l *Lane) readProgram(
	ctx context.Context, owner string, kept *budget.Body, t *tab,
) (message span, patience time.Duration, err error) {
	if err := kept.Check(); err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrTooLarge, err)
	}
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	release, err := l.config.Budget.Hold(ctx, owner, kept.Cost())
	if err != nil {
		return message, 0, err
	}
	defer release()
	text, err := scratch.ReadAll(kept.Open())
	if err != nil {
		return message, 0, err
	}
	request := RunCodeRequest{CompileTimeout: 10, RunTimeout: 10}
	if err := json.Unmarshal(text, &request); err != nil {
		return message, 0, wrong("the body", err)
	}
	p, err := request.program()
	p.Environment, p.Scope = l.config.RunCode, scopeOf(owner, "")
	if err == nil {
		message, err = charged{kept.Spool, t}.add(func(w io.Writer) error { return jsonio.Encode(w, &p) })
	}
	return message, p.CompileTime + p.RunTime + grace, err
}
