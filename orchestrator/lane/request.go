package lane

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
	"github.com/rollfarm/rollfarm/tasks"
)

// maxID bounds a task's, in bytes, since a call keeps them all in memory.
const maxID = 4096

var runPattern = regexp.MustCompile(tasksets.NamePattern)

// ScoreRequest is the body of POST /v1/score. Its items are never all in memory.
type ScoreRequest struct {
	Items         []ScoreItem     `json:"items"`
	Taskset       string          `json:"taskset,omitempty" doc:"NAME or NAME@DIGEST, where task_id is looked up."`
	Defaults      json.RawMessage `json:"defaults,omitempty" doc:"environment, score, overrides, seed, format and columns, for the items that have a task."`
	Run           string          `json:"run,omitempty" doc:"Also keeps the rows in Parquet, under this name."`
	Step          *int64          `json:"step,omitempty"`
	Deadline      json.RawMessage `json:"deadline,omitempty" doc:"Seconds from now, or a time such as 10m. There is none by default."`
	FinishStarted bool            `json:"finish_started,omitempty" doc:"The deadline only keeps items from starting."`
	Key           string          `json:"idempotency_key,omitempty" maxLength:"256"`
	Stream        bool            `json:"stream,omitempty" doc:"Sends each result as it ends, one to a line."`
}

// ScoreItem is one completion.
type ScoreItem struct {
	TaskID     json.RawMessage `json:"task_id,omitempty"`
	Task       json.RawMessage `json:"task,omitempty" doc:"In place of task_id: a job file's task, or a dataset's row."`
	Completion json.RawMessage `json:"completion" doc:"Text, or chat messages."`
}

type item struct {
	task       *callTask
	completion span
	sample     int64
}

// bounded fails once one value has taken more than maxItemBytes.
type bounded struct {
	io.Reader
	room int64
}

var errItemSize = fmt.Errorf("it is larger than %d MiB; give its bulk as files of a task set, with `rollfarm taskset`", maxItemBytes>>20)

func (b *bounded) Read(data []byte) (int, error) {
	if b.room <= 0 {
		return 0, errItemSize
	}
	n, err := b.Reader.Read(data[:min(int64(len(data)), b.room)])
	b.room -= int64(n)
	return n, err
}

// parser reads a request one value at a time.
type parser struct {
	*json.Decoder
	source *bounded
}

func (p parser) next(where string, into any) error {
	p.source.room = maxItemBytes
	return wrong(where, p.Decode(into))
}

func (p parser) expect(where string, delimiter json.Delim, advice string) error {
	p.source.room = maxItemBytes
	token, err := p.Token()
	if err == nil && token != delimiter {
		err = errors.New(advice)
	}
	return wrong(where, err)
}

func wrong(where string, err error) error {
	mismatch, isMismatch := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case err == nil:
		return nil
	case isMismatch:
		return invalid("%s: it cannot be a JSON %s; /openapi.json gives the form", strings.TrimSuffix(where+"."+mismatch.Field, "."), mismatch.Value)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return invalid("%s: the JSON ends too soon", where)
	}
	return invalid("%s: %.300s", where, strings.TrimPrefix(err.Error(), "json: "))
}

// parse fills in the call's options and items, and returns a digest of what decides its rows.
func (c *Call) parse(body io.Reader) (fingerprint string, err error) {
	source, r, hash := &bounded{Reader: body}, &c.request, sha256.New()
	p := parser{json.NewDecoder(source), source}
	p.DisallowUnknownFields()
	options := map[string]any{
		"taskset": &r.Taskset, "defaults": &r.Defaults, "run": &r.Run, "step": &r.Step, "deadline": &r.Deadline,
		"finish_started": &r.FinishStarted, "idempotency_key": &r.Key, "stream": &r.Stream,
	}
	for err = p.expect("the body", '{', `expected {"items": [...]}`); err == nil && p.More(); {
		var key json.Token
		if key, err = p.Token(); err != nil {
			return "", wrong("the body", err)
		}
		switch name := fmt.Sprint(key); {
		case name == "items" && c.items == nil:
			err = c.parseItems(p, hash)
		case options[name] != nil:
			err = p.next(name, options[name])
			delete(options, name)
		default:
			err = invalid("the key %.80q is unknown or repeated; %s", name,
				tasks.Advise(name, strings.Fields("items taskset defaults run step deadline finish_started idempotency_key stream")))
		}
	}
	if err == nil {
		err = p.expect("the body", '}', "expected a key")
	}
	if _, end := p.Token(); err == nil && end != io.EOF {
		err = invalid("the body goes on after its JSON")
	}
	switch {
	case err != nil:
		return "", err
	case c.items == nil:
		return "", invalid(`it has no items; add them, each like {"task_id": ID, "completion": TEXT}`)
	case r.Run != "" && !runPattern.MatchString(r.Run):
		return "", invalid("run: %.120q is no name; use up to 100 letters, digits, '.', '_' and '-', starting with a letter or digit", r.Run)
	}
	err = jsonio.EncodeEscaped(hash, []any{r.Taskset, r.Defaults, r.Run, r.Step})
	_, _ = io.WriteString(hash, "\n")
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func given(value json.RawMessage) bool { return len(value) > 0 && string(value) != "null" }

func (c *Call) parseItems(p parser, hash io.Writer) error {
	if err := p.expect("items", '[', "expected a list"); err != nil {
		return err
	}
	c.items = []item{}
	byKey := map[string]*callTask{}
	for p.More() {
		where, in := fmt.Sprintf("items[%d]", len(c.items)), ScoreItem{}
		if len(c.items) == maxItems {
			return invalid("it has more than %d items; split the call", maxItems)
		} else if err := p.next(where, &in); err != nil {
			return err
		} else if given(in.Task) == given(in.TaskID) {
			return invalid("%s: give either task_id or task", where)
		}
		completion, err := datasets.InlineCompletion(in.Completion)
		if err != nil {
			return invalid("%s.completion: %v", where, err)
		}
		var key string
		task := &callTask{first: len(c.items)}
		if given(in.Task) {
			key = fmt.Sprintf("task %x", sha256.Sum256(in.Task))
			task.inline = key
		} else if task.id, err = datasets.InlineID(in.TaskID); err != nil || len(task.id) > maxID {
			return invalid("%s.task_id: expected a task's id, as text or a number", where)
		} else {
			key = "id " + task.id
		}
		if byKey[key] == nil {
			byKey[key], c.tasks = task, append(c.tasks, task)
			task.text, err = c.input.addBytes(in.Task)
		}
		_, _ = fmt.Fprintf(hash, "%q %d ", key, len(completion))
		at, failed := c.input.add(func(w io.Writer) error {
			_, err := io.WriteString(io.MultiWriter(w, hash), completion)
			return err
		})
		if err = errors.Join(err, failed); err != nil {
			return err
		}
		c.items = append(c.items, item{task: byKey[key], completion: at})
	}
	return p.expect("items", ']', "expected an item")
}

// parseDeadline returns zero for none.
func parseDeadline(value json.RawMessage) (time.Duration, error) {
	if !given(value) {
		return 0, nil
	}
	text := string(bytes.Trim(value, `"`))
	var seconds float64
	if wait, err := time.ParseDuration(text); err == nil {
		seconds = wait.Seconds()
	} else {
		_ = json.Unmarshal([]byte(text), &seconds) // or else it stays zero
	}
	if seconds <= 0 || seconds > 7*24*3600 {
		return 0, invalid(`deadline: %.40s is not a time from now; write seconds, or a time such as "10m", of up to a week`, value)
	}
	return time.Duration(math.Ceil(seconds * float64(time.Second))), nil
}
