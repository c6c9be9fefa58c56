package embedded

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

// NATS is a server with no listener.
type NATS struct {
	// Conn has all rights, and reaches the server through a pipe in memory.
	Conn *nats.Conn

	server *server.Server
	passes *passes
	failed failure
}

// StartNATS serves the streams that are kept in dir. They survive a killed
// process, but the last two seconds may not survive a loss of power.
func StartNATS(dir string) (*NATS, error) {
	dropIndexes(dir)
	n, err := startNATS(&server.Options{
		JetStream: true, StoreDir: dir, SyncInterval: 2 * time.Second,
		// The default is a share of the space free at the start, which would
		// refuse writes on a disk that has room again.
		JetStreamMaxStore: 1 << 60, JetStreamMaxMemory: 1 << 30,
	})
	if err != nil {
		return nil, fmt.Errorf("start NATS in %s: %w", dir, err)
	}
	return n, nil
}

// dropIndexes makes NATS check every message as it starts, and drop the damaged ones, as it does after a kill.
// With the index of a clean stop it would trust them, and fail each later write that meets one.
func dropIndexes(dir string) {
	indexes, _ := fs.Glob(os.DirFS(dir), "jetstream/*/streams/*/msgs/index.db")
	for _, name := range indexes {
		_ = os.Remove(filepath.Join(dir, name))
	}
}

// StartEdge starts a server that stores nothing, for workers' tunnels to end in when the streams are in a cluster.
func StartEdge() (*NATS, error) {
	n, err := startNATS(&server.Options{})
	if err != nil {
		return nil, fmt.Errorf("start NATS for workers: %w", err)
	}
	return n, nil
}

func startNATS(options *server.Options) (*NATS, error) {
	passes := &passes{own: rand.Text()}
	options.DontListen, options.NoSigs, options.WriteDeadline = true, true, time.Minute
	options.CustomClientAuthentication, options.AuthTimeout = passes, time.Minute.Seconds()
	s, err := server.NewServer(options)
	if err != nil {
		return nil, err
	}
	n := &NATS{server: s, passes: passes, failed: newFailure()}
	s.SetLogger(natsLogger{n.failed}, false, false)
	s.Start()
	select {
	case err = <-n.failed:
	default:
		if s.ReadyForConnections(time.Minute) {
			n.Conn, err = nats.Connect("", nats.InProcessServer(s), nats.Token(passes.own), nats.Timeout(time.Minute), nats.MaxReconnects(-1),
				nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
		} else {
			err = errors.New("it did not become ready")
		}
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Failed yields an error when the server can no longer store messages.
func (n *NATS) Failed() <-chan error { return n.failed }

// Close stops the server.
func (n *NATS) Close() {
	if n.Conn != nil {
		n.Conn.Close()
	}
	// Otherwise the server would pause to tell consumers, which are all in this process, that it is going.
	_ = n.server.ShutdownJetStream()
	n.server.Shutdown()
	n.server.WaitForShutdown()
}

type natsLogger struct{ failed failure }

func (natsLogger) Noticef(string, ...any) {}
func (natsLogger) Debugf(string, ...any)  {}
func (natsLogger) Tracef(string, ...any)  {}

func (l natsLogger) Warnf(format string, args ...any) { l.Errorf(format, args...) }

func (l natsLogger) Errorf(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	if diskIsFull(line) || strings.Contains(strings.ToLower(line), "critical write error") {
		l.Fatalf("%s", line)
	}
}

func (l natsLogger) Fatalf(format string, args ...any) {
	l.failed.report(fmt.Errorf("NATS failed: %s", fmt.Sprintf(format, args...)))
}
