package bus

import (
	"context"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
)

// Bridge joins the workers of a NATS server that stands alone, the edge, to a cluster. No subject
// is carried both ways, so nothing loops. It leaves it to the edge to hold workers to their Rights.
type Bridge struct {
	cluster *nats.Conn
	// down is shared, so that a worker costs no goroutine.
	down chan *nats.Msg

	mu      sync.Mutex
	workers map[string]*carried
}

type carried struct {
	subscription *nats.Subscription
	tunnels      int
}

// NewBridge carries messages until ctx ends. The caller still owns both connections.
func NewBridge(ctx context.Context, edge, cluster *nats.Conn) (*Bridge, error) {
	said, _ := Rights("*")
	for _, subject := range said {
		up, err := edge.Subscribe(subject, func(msg *nats.Msg) {
			if cluster.IsConnected() { // it would be kept, and arrive when it is no longer true
				_ = cluster.PublishMsg(msg)
			}
		})
		if err != nil {
			return nil, fmt.Errorf("listen to workers: %w", err)
		}
		context.AfterFunc(ctx, func() { _ = up.Unsubscribe() })
	}
	b := &Bridge{cluster: cluster, down: make(chan *nats.Msg, 1<<15), workers: map[string]*carried{}}
	go func() {
		for {
			select {
			case msg := <-b.down:
				msg.Reply = ""
				_ = edge.PublishMsg(msg)
			case <-ctx.Done():
				return
			}
		}
	}()
	return b, edge.Flush()
}

// Carry brings a worker's orders and replies to the edge, until drop is called.
// They come once, even while an old tunnel lingers beside a new one.
func (b *Bridge) Carry(worker string) (drop func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := b.workers[worker]
	if c == nil {
		c = &carried{}
		if c.subscription, err = b.cluster.ChanSubscribe(toPrefix+worker+".>", b.down); err != nil {
			return nil, fmt.Errorf("listen on NATS: %w", err)
		}
		b.workers[worker] = c
	}
	c.tunnels++
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if c.tunnels--; c.tunnels == 0 {
			_ = c.subscription.Unsubscribe()
			delete(b.workers, worker)
		}
	}, nil
}
