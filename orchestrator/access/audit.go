package access

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

const (
	auditVersion = 1
	maxField     = 256
	// omittedDelay is how soon the count of refusals that were left out is written.
	omittedDelay = 10 * time.Second
)

// An Event's outcome is one of these.
const (
	Done    = "done"
	Refused = "refused"
	Failed  = "failed"
)

// Event is a line of the audit log.
type Event struct {
	User    string `json:"user,omitempty"`
	Role    Role   `json:"role,omitempty"`
	TokenID string `json:"token_id,omitempty"`
	Action  string `json:"action"`
	Target  string `json:"target,omitempty"`
	Outcome string `json:"outcome"`
	Status  int    `json:"status,omitempty"`
	Detail  string `json:"detail,omitempty"`
	// Remote is the client's IP address.
	Remote string `json:"remote,omitempty"`
	// Omitted counts the refusals that came too fast to get a line each.
	Omitted int `json:"omitted,omitempty"`
}

// Audit is a log that is only ever added to. It is safe for concurrent use. A nil Audit records nothing.
type Audit struct {
	file *os.File
	// Each source has its own allowance, so that one flood does not hide what others try.
	eachSource *Limiter
	allSources *rate.Limiter

	mu      sync.Mutex
	torn    bool // the file ends within a line
	omitted int
}

// OpenAudit opens the log at path, or starts it.
func OpenAudit(path string) (*Audit, error) {
	err := os.MkdirAll(filepath.Dir(path), 0o700)
	a := &Audit{eachSource: NewLimiter(0.2, 100), allSources: rate.NewLimiter(5, 1000)}
	if err == nil {
		a.file, err = os.OpenFile(path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("open the audit log: %w", err)
	}
	info, err := a.file.Stat()
	if err == nil && info.Size() > 0 {
		var last [1]byte
		_, err = a.file.ReadAt(last[:], info.Size()-1)
		a.torn = last[0] != '\n'
	}
	if err = cmp.Or(err, atomicfile.Sync(filepath.Dir(path))); err != nil {
		return nil, errors.Join(fmt.Errorf("open the audit log: %w", err), a.file.Close())
	}
	return a, nil
}

// Record returns once the event is on disk. Refusals in a flood are only counted.
func (a *Audit) Record(e Event) error {
	if a == nil {
		return nil
	}
	if e.Outcome == Refused && (a.eachSource.Take(cmp.Or(e.TokenID, e.Remote)) > 0 || !a.allSources.Allow()) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.omitted++; a.omitted == 1 {
			time.AfterFunc(omittedDelay, func() { _ = a.recordOmitted() })
		}
		return nil
	}
	return a.write(e)
}

func (a *Audit) recordOmitted() error {
	a.mu.Lock()
	n := a.omitted
	a.omitted = 0
	a.mu.Unlock()
	if n == 0 {
		return nil
	}
	return a.write(Event{Action: "flood", Outcome: Refused, Omitted: n})
}

func (a *Audit) write(e Event) error {
	e.Action, e.Target, e.Detail = Redact(e.Action), Redact(e.Target), Redact(e.Detail)
	line, err := json.Marshal(struct {
		Version int       `json:"version"`
		Time    time.Time `json:"time"`
		Event
	}{auditVersion, time.Now().UTC(), e})
	if err != nil {
		return err
	}
	a.mu.Lock()
	if line = append(line, '\n'); a.torn {
		line = append([]byte{'\n'}, line...)
	}
	n, err := a.file.Write(line)
	if n > 0 {
		a.torn = line[n-1] != '\n'
	}
	a.mu.Unlock()
	if err == nil {
		err = a.file.Sync() // outside the lock, so that events share a flush
	}
	if err != nil {
		return fmt.Errorf("write to the audit log: %w", err)
	}
	return nil
}

// each visits the events that the log holds, and skips lines that are torn.
func (a *Audit) each(visit func(Event)) error {
	if a == nil {
		return nil
	}
	lines := bufio.NewReader(io.NewSectionReader(a.file, 0, math.MaxInt64))
	for {
		line, err := lines.ReadBytes('\n')
		var e Event
		if json.Unmarshal(line, &e) == nil {
			visit(e)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Redact shortens text that a client chose, and takes out any token that was pasted into it.
func Redact(text string) string {
	if text = secretPattern.ReplaceAllString(text, secretPrefix+"..."); len(text) > maxField {
		return strings.ToValidUTF8(text[:maxField], "") + "..."
	}
	return text
}

// Close ends the log.
func (a *Audit) Close() error {
	if a == nil {
		return nil
	}
	return errors.Join(a.recordOmitted(), a.file.Close())
}
