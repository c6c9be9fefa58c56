// Package fleet is all that a worker needs of a server: a tunnel to NATS, blobs
// by digest, and a memo by which all hosts agree on what a tag or a build gave.
package fleet

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
	"github.com/rollfarm/rollfarm/internal/livewire"
)

// Door is the NATS server that tunnels end in.
type Door interface {
	// Admit returns a pipe to the server, and the token for one login with just these rights.
	Admit(publish, subscribe []string) (pipe net.Conn, pass string, err error)
}

// Blobs is the store that all servers share.
type Blobs interface {
	blob.Source
	blob.Sink
	Has(ctx context.Context, digest string) (bool, error)
}

// Config is what a Fleet works with.
type Config struct {
	Door Door
	// Cluster is nil unless the streams are in an external NATS, and not behind Door.
	Cluster *nats.Conn
	Bus     *bus.Bus
	Blobs   Blobs
	// Log may be nil.
	Log *slog.Logger
}

// Fleet serves the paths under /v1/fleet/. Whoever mounts it checks the caller's role.
type Fleet struct {
	http.Handler
	config Config
	ctx    context.Context
	stop   context.CancelFunc
	bridge *bus.Bridge // nil without a cluster
	memo   *memo
}

// New returns a Fleet, which the caller closes.
func New(config Config) (*Fleet, error) {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	f := &Fleet{config: config, memo: newMemo(config.Bus)}
	f.ctx, f.stop = context.WithCancel(context.Background())
	if config.Cluster != nil {
		if err := f.openBridge(); err != nil {
			f.stop()
			return nil, fmt.Errorf("bridge workers to the NATS cluster: %w", err)
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+fleetwire.ConnectPath, f.connect)
	mux.HandleFunc("HEAD "+fleetwire.BlobsPath+"{digest}", f.hasBlob)
	mux.HandleFunc("GET "+fleetwire.BlobsPath+"{digest}", f.getBlob)
	mux.HandleFunc("PUT "+fleetwire.BlobsPath+"{digest}", f.putBlob)
	mux.HandleFunc("POST "+fleetwire.MemoPath, f.remember)
	f.Handler = mux
	go f.memo.sweepDaily(f.ctx, config.Log)
	return f, nil
}

// Close ends every tunnel, which http.Server.Shutdown does not.
func (f *Fleet) Close() { f.stop() }

func (f *Fleet) openBridge() error {
	door := &counterpart{door: f.config.Door}
	edge, err := nats.Connect("", nats.InProcessServer(door), nats.TokenHandler(func() string { return door.pass }),
		nats.Timeout(time.Minute), nats.MaxReconnects(-1),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			f.config.Log.Warn("the bridge to the NATS cluster drops messages", "error", err)
		}))
	if err != nil {
		return err
	}
	context.AfterFunc(f.ctx, edge.Close)
	f.bridge, err = bus.NewBridge(f.ctx, edge, f.config.Cluster)
	return err
}

// counterpart is the bridge's login: it hears what any worker may say, and says what any may hear.
type counterpart struct {
	door Door
	pass string
}

func (c *counterpart) InProcessConn() (pipe net.Conn, err error) {
	said, heard := bus.Rights("*")
	pipe, c.pass, err = c.door.Admit(heard, said)
	return pipe, err
}

// refuse answers in the form of the rest of the API (RFC 9457).
func refuse(w http.ResponseWriter, status int, format string, args ...any) {
	livewire.WriteFailure(w, &livewire.Failure{Title: http.StatusText(status), Status: status, Detail: fmt.Sprintf(format, args...)})
}
