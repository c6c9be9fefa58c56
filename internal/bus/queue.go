package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Work refers to one attempt at one rollout of a stored plan.
type Work struct {
	Range Range  `json:"range"`
	Plan  string `json:"plan"`
	Index int64  `json:"index"`
	// Attempt travels in the message, since a count of deliveries would charge
	// a rollout for every restart of the farm.
	Attempt int64 `json:"attempt"`
	// Due is when the attempt may start.
	Due time.Time `json:"due"`
}

// Enqueue returns once all of work is stored, in order.
func (b *Bus) Enqueue(ctx context.Context, work ...Work) error {
	for batch := range slices.Chunk(work, 256) {
		if err := b.enqueue(ctx, batch); err != nil {
			return fmt.Errorf("add to the work queue: %w", err)
		}
	}
	return nil
}

func (b *Bus) enqueue(ctx context.Context, batch []Work) error {
	acks := make([]jetstream.PubAckFuture, len(batch))
	for i, w := range batch {
		data, err := json.Marshal(w)
		if err == nil {
			acks[i], err = b.js.PublishAsync(w.Range.subject(workPrefix), data)
		}
		if err != nil {
			return err
		}
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err := <-ack.Err():
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Queued counts the range's work that is waiting or running.
func (b *Bus) Queued(ctx context.Context, r Range) (uint64, error) {
	subject := r.subject(workPrefix)
	counts, err := b.count(ctx, workStream, subject)
	if err != nil {
		return 0, fmt.Errorf("inspect the work queue: %w", err)
	}
	return counts[subject], nil
}

// Withdraw takes the range's work out of the queue. What is running runs on.
func (b *Bus) Withdraw(ctx context.Context, r Range) error {
	if err := b.work.Purge(ctx, jetstream.WithPurgeSubject(r.subject(workPrefix))); err != nil {
		return fmt.Errorf("withdraw from the work queue: %w", err)
	}
	return nil
}

// Take passes at most n deliveries to start, each as it arrives. It returns
// with fewer, or none, when the queue stays empty for a while.
func (b *Bus) Take(ctx context.Context, n int, start func(*Delivery)) error {
	poll, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	batch, err := b.workers.Fetch(n, jetstream.FetchContext(poll))
	if err == nil {
		for msg := range batch.Messages() {
			d := &Delivery{msg: msg, lease: b.lease}
			if json.Unmarshal(msg.Data(), &d.Work) != nil {
				_ = msg.Term() // the orchestrator finds the gap and fills it
				continue
			}
			start(d)
		}
		err = batch.Error()
	}
	if err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("take from the work queue: %w", err)
	}
	return nil
}

// Delivery is work on lease to one worker. Its methods report no errors: if
// word does not reach the queue, the lease ends and the work is delivered again.
type Delivery struct {
	Work
	msg   jetstream.Msg
	lease time.Duration
}

// Hold renews the lease until stop is called.
func (d *Delivery) Hold() (stop func()) {
	done := make(chan struct{})
	go func() {
		renew := time.NewTicker(d.lease / 4)
		defer renew.Stop()
		for {
			select {
			case <-renew.C:
				_ = d.msg.InProgress()
			case <-done:
				return
			}
		}
	}()
	return func() { close(done) }
}

// Done removes the work from the queue. Its result, or its next attempt, must
// be stored first.
func (d *Delivery) Done() { _ = d.msg.Ack() }

// Release hands the work back as it came, to be delivered again after delay.
func (d *Delivery) Release(delay time.Duration) { _ = d.msg.NakWithDelay(delay) }
