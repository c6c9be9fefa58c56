package api

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

const (
	// trusted is how long after its last answer a worker is called without a look whether it is there.
	trusted = 5 * time.Second
	// rejoinTime is how long workers get to come back to a server that has just started.
	rejoinTime = 15 * time.Second
	// absenceTime is how long a call waits for a worker that the scheduler has not given up.
	absenceTime = time.Minute
	probeTime   = 2 * time.Second
	smallBody   = 64 << 10
)

var errUnreachable = errors.New("the worker does not answer")

// send makes a request of a worker, in the caller's name. route is "METHOD /path".
func (s *sandboxes) send(ctx context.Context, worker, route string, body io.Reader) (*http.Response, error) {
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(ctx, method, "http://"+worker+livewire.Prefix+path, body)
	if err != nil {
		return nil, err
	}
	who := access.From(ctx)
	if request.Header.Set(livewire.UserHeader, who.User); who.Sees("") {
		request.Header.Set(livewire.SeesAllHeader, "1")
	}
	response, err := s.Hosts.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("%w: %v", errUnreachable, err)
	}
	s.heard.Store(worker, time.Now())
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	if response.Header.Get(livewire.ConcealedHeader) != "" { // by one worker at most
		conceal(ctx)
	}
	return nil, livewire.ReadFailure(response)
}

// exchange is send for JSON of any size, which passes through kept both ways. in may be nil.
func (s *sandboxes) exchange(
	ctx context.Context, worker, route string, in any, kept *scratch.Spool,
) (*io.SectionReader, error) {
	var body io.Reader
	if in != nil {
		question, err := kept.Add(func(w io.Writer) error { return jsonio.Encode(w, in) })
		if body = question; err == nil && question.Size() <= smallBody { // it then travels with its header
			var data []byte
			data, err = scratch.ReadAll(question)
			body = bytes.NewReader(data)
		}
		if err != nil {
			return nil, err
		}
	}
	response, err := s.send(ctx, worker, route, body)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	return kept.Add(func(w io.Writer) error {
		_, err := io.Copy(w, response.Body)
		if err != nil && !errors.As(err, new(*fs.PathError)) {
			err = fmt.Errorf("%w: %v", errUnreachable, err)
		}
		return err
	})
}

// ask is exchange for a small answer. out may be nil too.
func (s *sandboxes) ask(ctx context.Context, worker, route string, in, out any) error {
	kept := &scratch.Spool{Dir: s.SpoolDir}
	defer kept.Close()
	answer, err := s.exchange(ctx, worker, route, in, kept)
	if err != nil || out == nil || answer.Size() == 0 {
		return err
	}
	return json.NewDecoder(answer).Decode(out)
}

// askAll returns the answers of the workers that do not refuse, by worker.
func askAll[T any](ctx context.Context, s *sandboxes, route string) (answers map[string]T, unreachable []string, err error) {
	workers, err := s.Farm.Workers(ctx)
	answers = map[string]T{}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(256)
	for _, worker := range idsOf(workers) {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, 2*probeTime)
			defer cancel()
			var answer T
			err := s.ask(ctx, worker, route, nil, &answer)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				answers[worker] = answer
			} else if !errors.As(err, new(*livewire.Failure)) {
				unreachable = append(unreachable, worker)
			}
			return nil
		})
	}
	_ = group.Wait()
	slices.Sort(unreachable)
	return answers, unreachable, err
}

// reach returns a sandbox's worker once it is known to answer. So a call that
// comes while the worker reconnects waits, and is not sent into the void.
func (s *sandboxes) reach(ctx context.Context, id string) (string, error) {
	worker := livewire.WorkerOf(id)
	if worker == "" {
		return "", livewire.NoSandbox(id)
	}
	if last, ok := s.heard.Load(worker); ok && time.Since(last.(time.Time)) < trusted {
		return worker, nil
	}
	return worker, s.await(ctx, worker)
}

func (s *sandboxes) await(ctx context.Context, worker string) error {
	s.heard.Delete(worker)
	for began := time.Now(); time.Since(began) < absenceTime && ctx.Err() == nil; {
		probe, cancel := context.WithTimeout(ctx, probeTime)
		err := s.ask(probe, worker, "POST "+livewire.CensusPath, nil, nil)
		if errors.Is(err, errUnreachable) {
			<-probe.Done()
		}
		if cancel(); !errors.Is(err, errUnreachable) {
			return err
		} else if s.gone(ctx, worker) {
			return livewire.SandboxLost.Errorf("the sandbox was lost with its worker, %s; this is a fault of the farm, so create another and give the episode no reward", worker)
		}
	}
	return errUnreachable
}

// gone reports whether the farm has given a worker up.
func (s *sandboxes) gone(ctx context.Context, worker string) bool {
	workers, err := s.Farm.Workers(ctx)
	return err == nil && time.Since(s.started) > rejoinTime && !slices.Contains(idsOf(workers), worker)
}

// brokeOff finds out what it means that a call got no answer.
func (s *sandboxes) brokeOff(ctx context.Context, worker string, err error) error {
	if !errors.Is(err, errUnreachable) || ctx.Err() != nil || visitOf(ctx).bodyFault != nil {
		return err
	} else if err := s.await(ctx, worker); err != nil {
		return err
	}
	return livewire.FarmFault.Errorf("the way to the sandbox's worker broke during the call, which may or may not have had its effect; the sandbox is still there")
}

// relay passes a call on to its sandbox's worker, and the answer back.
func (s *sandboxes) relay(w http.ResponseWriter, r *http.Request) error {
	ctx := r.Context()
	worker, err := s.reach(ctx, r.PathValue("id"))
	if err != nil {
		return err
	}
	var body io.Reader
	lent := &lentBody{from: r.Body}
	if r.ContentLength < 0 || r.ContentLength > smallBody {
		body = lent
	} else if r.ContentLength > 0 {
		data, err := io.ReadAll(r.Body)
		if err != nil {
			return err
		}
		body = bytes.NewReader(data)
	}
	response, err := s.send(ctx, worker, r.Method+" "+r.URL.RequestURI(), body)
	if lent.takeBack(); err != nil {
		return s.brokeOff(ctx, worker, err)
	}
	defer func() { _ = response.Body.Close() }()
	kind := response.Header.Get("Content-Type")
	if kind != "" {
		w.Header().Set("Content-Type", kind)
	}
	w.WriteHeader(response.StatusCode)
	if kind == "application/x-ndjson" {
		s.relayLines(ctx, worker, w, bufio.NewReader(response.Body))
	} else if _, err := io.Copy(w, response.Body); err != nil {
		panic(http.ErrAbortHandler) // or the client would take a part for the whole
	}
	return nil
}

func (s *sandboxes) relayLines(ctx context.Context, worker string, w http.ResponseWriter, lines *bufio.Reader) {
	for control := http.NewResponseController(w); ; {
		if lines.Buffered() == 0 {
			_ = control.Flush()
		}
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return
		} else if err != nil {
			_ = json.NewEncoder(w).Encode(livewire.ExecEvent{Error: livewire.AsFailure(s.brokeOff(ctx, worker, errUnreachable))})
			return
		} else if _, err := w.Write(line); err != nil {
			return
		}
	}
}

// lentBody keeps a transport from reading a request's body after its handler has moved on.
type lentBody struct {
	mu   sync.Mutex
	from io.Reader
}

func (b *lentBody) Read(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.from == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.from.Read(data)
}

func (b *lentBody) takeBack() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.from = nil
}
