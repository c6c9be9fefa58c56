package bus

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/tasks"
)

// Offer is what a worker can do.
type Offer struct {
	// Name is for people, and goes into each row.
	Name     string    `json:"name"`
	Slots    int       `json:"slots"`
	Runtimes []Runtime `json:"runtimes"`
	// Secrets names the keys that it holds.
	Secrets []string `json:"secrets,omitempty"`
}

// Isolates reports whether one of the runtimes meets a floor.
func (o Offer) Isolates(floor tasks.Isolation) bool {
	return floor == "" || slices.ContainsFunc(o.Runtimes, func(r Runtime) bool { return r.Isolation.Satisfies(floor) })
}

// Suits reports whether the worker has what the terms need.
func (o Offer) Suits(terms Terms) bool {
	return o.Isolates(terms.Isolation) && !slices.ContainsFunc(terms.Secrets, func(name string) bool { return !slices.Contains(o.Secrets, name) })
}

// Runtime is one that works on a worker, and that its operator accepts.
type Runtime struct {
	Name      string          `json:"name"`
	Isolation tasks.Isolation `json:"isolation"`
	Emulated  bool            `json:"emulated,omitempty"`
}

// Ref names one rollout in one generation of its job.
type Ref struct {
	Job        string `json:"j"`
	Generation int64  `json:"g,omitempty"`
	Index      int64  `json:"i"`
}

// Report is a worker's word to the scheduler. Any may be lost, so each Beat says all again.
type Report struct {
	// Room is how many rollouts it can have at once just now, those that it has included.
	Room int `json:"room"`
	// Ahead is how many more it would keep waiting, as its rollouts end so quickly.
	Ahead int `json:"ahead,omitempty"`
	// Done have their results in the log. Returned were not run to their end, through no fault.
	Done     []Ref   `json:"done,omitempty"`
	Returned []Ref   `json:"returned,omitempty"`
	Faults   []Fault `json:"faults,omitempty"`
	Beat     *Beat   `json:"beat,omitempty"`
}

// Fault is an attempt that the farm failed.
type Fault struct {
	Ref
	Reason string `json:"reason"`
}

// Beat renews a worker's leases.
type Beat struct {
	Offer   Offer `json:"offer"`
	Holding []Ref `json:"holding,omitempty"`
	// Warm lists environments whose snapshots it has, the last used first.
	Warm     []string `json:"warm,omitempty"`
	Draining bool     `json:"draining,omitempty"`
	// Leaving is its last word.
	Leaving bool `json:"leaving,omitempty"`
}

// Orders are the scheduler's word to a worker.
type Orders struct {
	Start []Work `json:"start,omitempty"`
	Stop  []Ref  `json:"stop,omitempty"`
	// Interval, if set, asks for a beat now, and then this often.
	Interval time.Duration `json:"interval,omitempty"`
}

// Work is one attempt at one rollout of a stored plan.
type Work struct {
	Ref
	// First is that of its range.
	First       int64  `json:"first"`
	Plan        string `json:"plan"`
	Environment string `json:"environment,omitempty"`
	Attempt     int64  `json:"attempt"`
	// Owner is the user whose job it is.
	Owner string `json:"owner,omitempty"`
	// Waited is its time in the queue.
	Waited time.Duration `json:"waited"`
}

// Range returns where the work's result goes.
func (w Work) Range() Range { return Range{Job: w.Job, Generation: w.Generation, First: w.First} }

// Rights returns all the subjects that a worker needs. Its id is letters, digits, '-' and '_'.
func Rights(worker string) (publish, subscribe []string) {
	return []string{fromPrefix + worker + ".>", resultPrefix + ">", chunkPrefix + ">"}, []string{toPrefix + worker + ".>"}
}

// Inbox is the nats.CustomInboxPrefix that keeps a worker's replies within its Rights.
func Inbox(worker string) string { return toPrefix + worker + ".inbox" }

// Link is a worker's end of the bus. It is safe for concurrent use.
type Link struct {
	*committer
	conn *nats.Conn
	id   string
}

// NewLink returns the link of a worker, whose id no other process has or had. The caller still owns conn.
func NewLink(conn *nats.Conn, worker string) (*Link, error) {
	c, err := newCommitter(conn)
	return &Link{c, conn, worker}, err
}

// Link returns the link of a worker in the server's own process.
func (b *Bus) Link(worker string) *Link { return &Link{b.committer, b.conn, worker} }

// ID returns the worker's id.
func (l *Link) ID() string { return l.id }

// Report sends a report, which may not arrive.
func (l *Link) Report(r Report) error { return send(l.conn, fromPrefix+l.id+".report", r) }

// Flush waits, for a moment at most, until NATS has all that was sent.
func (l *Link) Flush() { _ = l.conn.FlushTimeout(2 * time.Second) }

// Obey passes on orders, from one goroutine, until ctx ends.
func (l *Link) Obey(ctx context.Context, obey func(Orders)) error {
	return listen(ctx, l.conn, toPrefix+l.id+".orders", func(_ *nats.Msg, orders foldedOrders) { obey(orders.unfold()) })
}

// Order sends orders to a worker. They may not arrive.
func (b *Bus) Order(worker string, orders Orders) error {
	return send(b.conn, toPrefix+worker+".orders", fold(orders))
}

// Hear passes on every worker's reports, from one goroutine, until ctx ends.
func (b *Bus) Hear(ctx context.Context, hear func(worker string, r Report)) error {
	return listen(ctx, b.conn, fromPrefix+"*.report", func(msg *nats.Msg, r Report) {
		hear(strings.TrimSuffix(strings.TrimPrefix(msg.Subject, fromPrefix), ".report"), r)
	})
}

// Answer replies to the questions that servers Ask on a topic, until ctx ends.
func Answer[Q, A any](ctx context.Context, b *Bus, topic string, answer func(Q) A) error {
	return listen(ctx, b.conn, askPrefix+topic, func(msg *nats.Msg, question Q) {
		if data, err := json.Marshal(answer(question)); err == nil {
			_ = msg.Respond(compressor.EncodeAll(data, nil)) // a thousand workers must fit one message
		}
	})
}

// Ask returns the first answer to a question.
func Ask[A any](ctx context.Context, b *Bus, topic string, question any) (answer A, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout/4)
	defer cancel()
	data, err := json.Marshal(question)
	if err != nil {
		return answer, err
	}
	msg, err := b.conn.RequestWithContext(ctx, askPrefix+topic, data)
	if err == nil {
		data, err = decompressor.DecodeAll(msg.Data, nil)
	}
	if err == nil {
		err = json.Unmarshal(data, &answer)
	}
	if err != nil {
		return answer, fmt.Errorf("ask for %s: %w", topic, err)
	}
	return answer, nil
}

func send(conn *nats.Conn, subject string, message any) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return publish(conn, subject, data)
}

func publish(conn *nats.Conn, subject string, data []byte) error {
	if !conn.IsConnected() { // it would be kept, and arrive when it is no longer true
		return nats.ErrDisconnected
	}
	return conn.Publish(subject, data)
}

func listen[T any](ctx context.Context, conn *nats.Conn, subject string, handle func(*nats.Msg, T)) error {
	subscription, err := conn.Subscribe(subject, func(msg *nats.Msg) {
		var message T
		if json.Unmarshal(msg.Data, &message) == nil {
			handle(msg, message)
		}
	})
	if err != nil {
		return fmt.Errorf("listen on NATS: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = subscription.Unsubscribe() })
	return nil
}
