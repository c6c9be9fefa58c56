// Package bus is the only place where orchestrators and workers meet: a work
// queue and a results log, both on NATS JetStream.
package bus

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Stream names and subjects carry the version of the messages in them.
const (
	workStream    = "ROLLFARM_V1_WORK"
	resultsStream = "ROLLFARM_V1_RESULTS"
	workPrefix    = "rollfarm.v1.work."
	resultPrefix  = "rollfarm.v1.result."
	chunkPrefix   = "rollfarm.v1.chunk."
	workersName   = "workers"
)

// Config tunes a Bus. The zero value is ready for use.
type Config struct {
	// Lease is how long a silent worker keeps a rollout; zero means 30 seconds.
	Lease time.Duration
}

// Bus is safe for concurrent use.
type Bus struct {
	js      jetstream.JetStream
	work    jetstream.Stream
	results jetstream.Stream
	workers jetstream.Consumer
	lease   time.Duration
}

// Range names a run of a job's rollouts by its first index. Each range has its
// own subjects, so it can be followed, counted and trimmed on its own.
type Range struct {
	// Job is the job's id: letters, digits, '-' and '_'.
	Job   string `json:"job"`
	First int64  `json:"first"`
}

func (r Range) subject(prefix string) string {
	return fmt.Sprintf("%s%s.%d", prefix, r.Job, r.First)
}

// Open makes the streams if they are missing. The caller still owns conn.
func Open(ctx context.Context, conn *nats.Conn, config Config) (*Bus, error) {
	js, err := jetstream.New(conn, jetstream.WithPublishAsyncTimeout(30*time.Second), jetstream.WithDefaultTimeout(30*time.Second))
	if err != nil {
		return nil, err
	}
	b := &Bus{js: js, lease: cmp.Or(config.Lease, 30*time.Second)}
	b.results, err = js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{
		Name: resultsStream, Subjects: []string{resultPrefix + ">", chunkPrefix + ">"},
	})
	if err != nil {
		return nil, fmt.Errorf("open the results log: %w", err)
	}
	b.work, err = js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{
		Name: workStream, Subjects: []string{workPrefix + ">"}, Retention: jetstream.WorkQueuePolicy,
	})
	if err == nil {
		// Workers bound what they take by their slots, so the server need not.
		b.workers, err = b.work.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{
			Durable: workersName, AckPolicy: jetstream.AckExplicitPolicy, AckWait: b.lease,
			MaxAckPending: -1, MaxWaiting: 1 << 16,
		})
	}
	if err != nil {
		return nil, fmt.Errorf("open the work queue: %w", err)
	}
	return b, nil
}

// count returns the number of messages on each subject that matches filter.
func (b *Bus) count(ctx context.Context, name, filter string) (map[string]uint64, error) {
	// Info writes to its handle, so the shared ones cannot be used.
	stream, err := b.js.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	info, err := stream.Info(ctx, jetstream.WithSubjectFilter(filter))
	if err != nil {
		return nil, err
	}
	return info.State.Subjects, nil
}
