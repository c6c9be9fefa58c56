package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/orchestrator/embedded"
)

const (
	// inFlight is how many tasks may be published and not yet acked.
	inFlight = 4096
	// These are about the sizes of an order for one rollout, and of a simulated host's row.
	taskSize, resultSize = 160, 480
)

// bareJetStream returns how many tasks a second are stored, fetched, answered by a stored result and then acked. It has the
// server that rollfarm embeds, one connection in memory and no encoding. Nothing waits for a single message, and no result is read.
func bareJetStream(ctx context.Context, scratch string, n int) (float64, error) {
	dir, err := os.MkdirTemp(scratch, "bare")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server, err := embedded.StartNATS(dir)
	if err != nil {
		return 0, err
	}
	defer server.Close()
	js, err := jetstream.New(server.Conn, jetstream.WithPublishAsyncMaxPending(4*inFlight), jetstream.WithPublishAsyncTimeout(time.Minute))
	if err != nil {
		return 0, err
	}
	// A work queue, which deletes each task that is acked, would be slower.
	_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"task"}})
	if err != nil {
		return 0, err
	}
	results, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "RESULTS", Subjects: []string{"result"}})
	if err != nil {
		return 0, err
	}
	consumer, err := js.CreateConsumer(ctx, "TASKS", jetstream.ConsumerConfig{Durable: "workers", AckWait: time.Hour, MaxAckPending: -1})
	if err != nil {
		return 0, err
	}

	began := time.Now()
	if err := cycle(ctx, js, consumer, n); err != nil {
		return 0, err
	}
	took := time.Since(began)
	stored, err := results.Info(ctx)
	if err != nil {
		return 0, err
	}
	taken, err := consumer.Info(ctx)
	if err == nil && (stored.State.Msgs != uint64(n) || taken.AckFloor.Stream != uint64(n)) {
		err = fmt.Errorf("of %d tasks, %d have a result and %d are acked", n, stored.State.Msgs, taken.AckFloor.Stream)
	}
	return float64(n) / took.Seconds(), err
}

// cycle returns once the last of n tasks is acked.
func cycle(ctx context.Context, js jetstream.JetStream, consumer jetstream.Consumer, n int) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	type answered struct {
		task   jetstream.Msg
		result jetstream.PubAckFuture
	}
	open, waiting := make(chan struct{}, inFlight), make(chan answered, inFlight)
	task, result := make([]byte, taskSize), make([]byte, resultSize)
	go func() {
		for range n {
			select {
			case open <- struct{}{}:
			case <-ctx.Done():
				return
			}
			if _, err := js.PublishAsync("task", task); err != nil {
				fail(err)
			}
		}
	}()
	fetching, err := consumer.Consume(func(msg jetstream.Msg) {
		if stored, err := js.PublishAsync("result", result); err != nil {
			fail(err)
		} else {
			waiting <- answered{msg, stored}
		}
	}, jetstream.PullMaxMessages(inFlight))
	if err != nil {
		return err
	}
	defer fetching.Stop()
	for left := n; left > 0 && err == nil; left-- {
		var next answered
		select {
		case next = <-waiting:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		select {
		case err = <-next.result.Err():
		case <-next.result.Ok():
			if <-open; left > 1 {
				err = next.task.Ack()
			} else {
				err = next.task.DoubleAck(ctx)
			}
		}
	}
	return errors.Join(err, context.Cause(ctx))
}
