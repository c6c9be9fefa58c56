package bus

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
)

// streams holds the connections that one subscription hears of.
type streams struct {
	conn *nats.Conn
	mu   sync.Mutex
	open map[streamKey]*stream
}

// streamKey has the subject on which a connection's frames go out.
type streamKey struct {
	subject string
	id      uint64
}

func (all *streams) add(key streamKey) (*stream, net.Conn) {
	s, conn := newStream(key.id, func(data []byte) error { return publish(all.conn, key.subject, data) }, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.open, key)
	})
	all.mu.Lock()
	defer all.mu.Unlock()
	all.open[key] = s
	return s, conn
}

// listen passes on each frame, until ctx ends. back gives the subject that answers a frame's. accept may be nil.
func (all *streams) listen(ctx context.Context, subject string, back func(string) string, accept func(net.Conn)) error {
	all.open = map[streamKey]*stream{}
	subscription, err := all.conn.Subscribe(subject, func(msg *nats.Msg) {
		kind, id, number, payload, ok := parseFrame(msg.Data)
		key := streamKey{back(msg.Subject), id}
		all.mu.Lock()
		s := all.open[key]
		all.mu.Unlock()
		switch {
		case !ok:
		case s != nil:
			s.receive(kind, number, payload)
		case kind == frameOpen && accept != nil:
			s, conn := all.add(key)
			s.received = 1
			s.start()
			accept(conn)
		case kind == frameData || kind == frameCredit:
			_ = publish(all.conn, key.subject, frame(frameReset, id, 0, nil))
		}
	})
	if err == nil {
		err = subscription.SetPendingLimits(-1, -1) // each connection's window bounds it
	}
	if err != nil {
		return fmt.Errorf("listen on NATS: %w", err)
	}
	context.AfterFunc(ctx, func() {
		_ = subscription.Unsubscribe()
		all.mu.Lock()
		defer all.mu.Unlock()
		for _, s := range all.open {
			_ = s.pipe.Close()
		}
	})
	return nil
}

// Dialer makes connections to workers.
type Dialer struct {
	streams
	name string
}

// NewDialer returns a Dialer whose connections last until ctx ends, at most.
func (b *Bus) NewDialer(ctx context.Context) (*Dialer, error) {
	d := &Dialer{streams: streams{conn: b.conn}, name: rand.Text()}
	return d, d.listen(ctx, fromPrefix+"*.stream."+d.name, func(subject string) string { return toPrefix + strings.TrimPrefix(subject, fromPrefix) }, nil)
}

// Dial does not wait. If the worker is not there, the connection ends within some seconds.
func (d *Dialer) Dial(worker string) (net.Conn, error) {
	if !keyPattern.MatchString(worker) {
		return nil, fmt.Errorf("%q is not a worker's id", worker)
	}
	s, conn := d.add(streamKey{toPrefix + worker + ".stream." + d.name, mathrand.Uint64()})
	if err := s.write(frameOpen, nil); err != nil {
		return nil, fmt.Errorf("call a worker over NATS: %w", err)
	}
	s.start()
	return conn, nil
}

// Listen returns the connections that servers make to the worker. They last until ctx ends, at most.
func (l *Link) Listen(ctx context.Context) (net.Listener, error) {
	accepting, cancel := context.WithCancel(ctx)
	calls := listener{accepting.Done(), cancel, make(chan net.Conn)}
	all := &streams{conn: l.conn}
	return calls, all.listen(ctx, toPrefix+l.id+".stream.*", func(subject string) string { return fromPrefix + strings.TrimPrefix(subject, toPrefix) },
		func(conn net.Conn) {
			select {
			case calls.waiting <- conn:
			case <-accepting.Done():
				_ = conn.Close()
			}
		})
}

type listener struct {
	closed  <-chan struct{}
	cancel  context.CancelFunc
	waiting chan net.Conn
}

func (l listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.waiting:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l listener) Close() error { l.cancel(); return nil }

func (listener) Addr() net.Addr { return &net.UnixAddr{Net: "nats"} }
