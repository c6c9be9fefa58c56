// Package bus is the only place where servers and workers meet, all on NATS: a
// work queue of ranges, a results log, small tables of state, and each worker's
// own subjects. A server uses a Bus; a worker has only a Link.
package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Stream names and subjects carry the version of the messages in them.
const (
	workStream    = "ROLLFARM_V1_WORK"
	resultsStream = "ROLLFARM_V1_RESULTS"
	stateStream   = "ROLLFARM_V1_STATE"

	workPrefix   = "rollfarm.v1.work."
	resultPrefix = "rollfarm.v1.result."
	chunkPrefix  = "rollfarm.v1.chunk."
	statePrefix  = "rollfarm.v1.state."
	// A worker's id follows these two.
	toPrefix   = "rollfarm.v1.to."
	fromPrefix = "rollfarm.v1.from."
	askPrefix  = "rollfarm.v1.ask."
)

// callTimeout bounds a call whose request or answer went down with a NATS server.
const callTimeout = 10 * time.Second

// bounded holds each JetStream call to callTimeout. The client applies that only
// to a context without a deadline, and an activity has one that is a year away.
func bounded(ctx context.Context) context.Context {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) > callTimeout {
		return undated{ctx}
	}
	return ctx
}

// undated hides a context's deadline, and still ends at it.
type undated struct{ context.Context }

func (undated) Deadline() (time.Time, bool) { return time.Time{}, false }

// Config tunes a Bus. The zero value is ready for use.
type Config struct {
	// Replicas is how many NATS servers keep each stream; zero means one.
	Replicas int
	// Journal is the file that keeps durable tables through a power cut, or damage to NATS's files.
	// It is only for a NATS that no other Bus writes to. Without it, they last as NATS's streams do.
	Journal string
	// Log hears of what the journal restores.
	Log *slog.Logger
}

// Bus is safe for concurrent use.
type Bus struct {
	*committer
	conn                 *nats.Conn
	work, results, state jetstream.Stream
	journal              *journal
}

// Range names a run of a job's rollouts by its first index. Each range has its
// own subjects, so it can be followed and trimmed on its own.
type Range struct {
	// Job is the job's id: letters, digits, '-' and '_'.
	Job string `json:"job"`
	// Generation rises with each retry of the job, so that no earlier result counts for it.
	Generation int64 `json:"generation,omitempty"`
	First      int64 `json:"first"`
}

func (r Range) key() string { return fmt.Sprintf("%s.%d.%d", r.Job, r.Generation, r.First) }

// Open makes the streams if they are missing. The caller still owns conn.
func Open(ctx context.Context, conn *nats.Conn, config Config) (*Bus, error) {
	c, err := newCommitter(conn)
	if err != nil {
		return nil, err
	}
	b := &Bus{committer: c, conn: conn}
	for stream, wanted := range map[*jetstream.Stream]jetstream.StreamConfig{
		// Each open range has a consumer, and the default allows 1,000.
		&b.results: {Name: resultsStream, Subjects: []string{resultPrefix + ">", chunkPrefix + ">"}, MaxConsumers: 1 << 16},
		&b.work:    {Name: workStream, Subjects: []string{workPrefix + ">"}, MaxMsgsPerSubject: 1},
		&b.state:   {Name: stateStream, Subjects: []string{statePrefix + ">"}, MaxMsgsPerSubject: 1},
	} {
		wanted.Replicas = cmp.Or(config.Replicas, 1)
		if *stream, err = b.openStream(ctx, wanted); err != nil {
			return nil, err
		}
	}
	if config.Journal != "" {
		if b.journal, err = b.openJournal(ctx, config.Journal, cmp.Or(config.Log, slog.Default())); err != nil {
			return nil, fmt.Errorf("open the journal %s: %w", config.Journal, err)
		}
	}
	return b, nil
}

// openStream makes a stream if it is missing. It never leaves it fewer copies than it has, whatever one server was told.
func (b *Bus) openStream(ctx context.Context, wanted jetstream.StreamConfig) (jetstream.Stream, error) {
	stream, err := b.js.Stream(ctx, wanted.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) || err == nil && stream.CachedInfo().Config.Replicas < wanted.Replicas {
		stream, err = b.js.CreateOrUpdateStream(ctx, wanted)
	}
	if err != nil {
		return nil, fmt.Errorf("open the NATS stream %s: %w", wanted.Name, err)
	}
	return stream, nil
}

// Connected reports whether NATS can be reached at present.
func (b *Bus) Connected() bool { return b.conn.IsConnected() }

// subjects lists a stream's subjects that match filter and have messages.
func (b *Bus) subjects(ctx context.Context, name, filter string) (map[string]uint64, error) {
	// Info writes to its handle, so the shared ones cannot be used.
	stream, err := b.js.Stream(bounded(ctx), name)
	if err != nil {
		return nil, err
	}
	info, err := stream.Info(bounded(ctx), jetstream.WithSubjectFilter(filter))
	if err != nil {
		return nil, err
	}
	return info.State.Subjects, nil
}

// each visits the messages that match subject and come after a sequence, in order.
func each(ctx context.Context, stream jetstream.Stream, subject string, after uint64, visit func(*jetstream.RawStreamMsg) error) error {
	for {
		msg, err := stream.GetMsg(bounded(ctx), after+1, jetstream.WithGetMsgSubject(subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read from NATS: %w", err)
		}
		if err := visit(msg); err != nil {
			return err
		}
		after = msg.Sequence
	}
}

// follow visits the messages that match subject and come after a sequence, old and new, until ctx ends.
func follow(ctx context.Context, stream jetstream.Stream, subject string, after uint64, visit func(*jetstream.RawStreamMsg)) error {
	config := jetstream.OrderedConsumerConfig{FilterSubjects: []string{subject}, InactiveThreshold: 30 * time.Second}
	if after > 0 {
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, after+1
	}
	consumer, err := stream.OrderedConsumer(bounded(ctx), config)
	if err != nil {
		return fmt.Errorf("follow a NATS stream: %w", err)
	}
	following, err := consumer.Consume(func(msg jetstream.Msg) {
		if meta, err := msg.Metadata(); err == nil {
			visit(&jetstream.RawStreamMsg{Subject: msg.Subject(), Sequence: meta.Sequence.Stream, Header: msg.Headers(), Data: msg.Data()})
		}
		// The consumer lives on one NATS server, whose death only missed heartbeats reveal.
	}, jetstream.PullMaxBytes(8*chunkSize), jetstream.PullHeartbeat(2*time.Second))
	if err != nil {
		return fmt.Errorf("follow a NATS stream: %w", err)
	}
	context.AfterFunc(ctx, following.Stop)
	return nil
}

func purge(ctx context.Context, stream jetstream.Stream, subject string, options ...jetstream.StreamPurgeOpt) error {
	if err := stream.Purge(bounded(ctx), append(options, jetstream.WithPurgeSubject(subject))...); err != nil {
		return fmt.Errorf("trim a NATS stream: %w", err)
	}
	return nil
}

// isConflict reports whether a subject was no longer at the sequence that its writer expected.
func isConflict(err error) bool {
	const anotherInFlight = 10164
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || refusal.ErrorCode == anotherInFlight)
}
