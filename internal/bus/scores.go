package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// keyLasts is how long an idempotency key stands for its call.
	keyLasts = time.Hour
	// ScoresLast is how long a call's rows must stay in the log.
	ScoresLast = 2 * keyLasts

	// A row's subject goes on with RUN.CALL.STRAND, and that of its chunks with RUN.ID.
	runPrefix  = "rollfarm.v1.run."
	callPrefix = "rollfarm.v1.call."

	stepHeader = "Rollfarm-Step"
	sizeHeader = "Rollfarm-Size"
)

// Scores is the log of rows that were scored on demand. The first row of each item wins.
type Scores struct {
	js jetstream.JetStream
	// runs keeps rows until they are trimmed. calls has the keys, and the rows of no run, and forgets by itself.
	runs, calls jetstream.Stream
}

// OpenScores makes the streams if they are missing, with as many copies as the results log has.
func (b *Bus) OpenScores(ctx context.Context) (s *Scores, err error) {
	s = &Scores{js: b.js}
	for stream, wanted := range map[*jetstream.Stream]jetstream.StreamConfig{
		&s.runs:  {Name: "ROLLFARM_V1_RUNS", Subjects: []string{runPrefix + ">"}},
		&s.calls: {Name: "ROLLFARM_V1_CALLS", Subjects: []string{callPrefix + ">"}, MaxAge: ScoresLast},
	} {
		wanted.Replicas = b.results.CachedInfo().Config.Replicas
		if *stream, err = b.openStream(ctx, wanted); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Call is what an idempotency key stands for. Its fields are letters and digits.
type Call struct {
	ID string `json:"id"`
	// Run is empty if the rows are only for repeats of the call.
	Run         string `json:"run,omitempty"`
	Fingerprint string `json:"fingerprint"`
	// Strands is how many subjects its rows share. Zero gives each row its own, named by its index.
	Strands int `json:"strands,omitempty"`
}

// Claim returns the call that key stands for, which is the given one unless the key is in use.
func (s *Scores) Claim(ctx context.Context, key string, call Call) (Call, error) {
	data, err := json.Marshal(call)
	for expired := uint64(0); err == nil; {
		if _, err = s.js.Publish(ctx, callPrefix+key, data, jetstream.WithExpectLastSequencePerSubject(expired)); !isConflict(err) {
			break
		}
		var msg *jetstream.RawStreamMsg
		switch msg, err = s.calls.GetLastMsgForSubject(ctx, callPrefix+key); {
		case errors.Is(err, jetstream.ErrMsgNotFound):
			expired, err = 0, nil
		case err == nil && time.Since(msg.Time) > keyLasts:
			expired = msg.Sequence
		case err == nil:
			var first Call
			return first, json.Unmarshal(msg.Data, &first)
		}
	}
	if err != nil {
		return call, fmt.Errorf("record the idempotency key: %w", err)
	}
	return call, nil
}

func (s *Scores) place(run string) (jetstream.Stream, string) {
	if run == "" {
		return s.calls, callPrefix + "-."
	}
	return s.runs, runPrefix + run + "."
}

// Scored is one row of the log.
type Scored struct {
	stream jetstream.Stream
	prefix string
	msg    *jetstream.RawStreamMsg
}

// Sequence orders the rows.
func (r Scored) Sequence() uint64 { return r.msg.Sequence }

// Size is roughly the bytes that the row takes up.
func (r Scored) Size() int {
	size, _ := strconv.Atoi(r.msg.Header.Get(sizeHeader))
	return size
}

// Step is nil if the call gave none.
func (r Scored) Step() *int64 {
	if step, err := strconv.ParseInt(r.msg.Header.Get(stepHeader), 10, 64); err == nil {
		return &step
	}
	return nil
}

// Load reads the row.
func (r Scored) Load(ctx context.Context) (row tasks.Result, err error) {
	var chunks string
	if id := r.msg.Header.Get(chunksHeader); id != "" {
		chunks = r.prefix + id
	}
	data, err := joinChunks(ctx, r.stream, chunks, r.msg.Data)
	if err == nil {
		row, _, err = decode(data)
	}
	return row, err
}

var errEnough = errors.New("enough")

// Read visits a run's rows after a sequence, in order, while visit returns true.
func (s *Scores) Read(ctx context.Context, run string, after uint64, visit func(Scored) bool) error {
	stream, prefix := s.place(run)
	err := each(ctx, stream, prefix+"*.*", after, func(msg *jetstream.RawStreamMsg) error {
		if !visit(Scored{stream, prefix, msg}) {
			return errEnough
		}
		return nil
	})
	if err == errEnough {
		return nil
	}
	return err
}

// Trim drops a run's rows up to a sequence, and their chunks up to another, since a later row's may lie among them.
func (s *Scores) Trim(ctx context.Context, run string, rows, chunks uint64) error {
	stream, prefix := s.place(run)
	err := purge(ctx, stream, prefix+"*.*", jetstream.WithPurgeSequence(rows+1))
	if err == nil && chunks > 0 {
		err = purge(ctx, stream, prefix+"*", jetstream.WithPurgeSequence(chunks+1))
	}
	return err
}
