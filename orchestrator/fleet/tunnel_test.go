package fleet_test

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

// obedient is a worker whose orders can be counted.
type obedient struct {
	*uplink.Uplink
	farm   *farm
	orders chan bus.Orders
	sent   time.Duration
}

func (f *farm) obey(u *uplink.Uplink) *obedient {
	o := &obedient{Uplink: u, farm: f, orders: make(chan bus.Orders, 1024)}
	must(f.T, u.Link.Obey(f.Context(), func(orders bus.Orders) { o.orders <- orders }))
	return o
}

// reach sends numbered orders until three have come, and sees that none came twice.
func (o *obedient) reach() {
	o.farm.Helper()
	first, deadline := o.sent+1, time.After(time.Minute)
	for seen := map[time.Duration]bool{}; len(seen) < 3; {
		select {
		case orders := <-o.orders:
			if seen[orders.Interval] {
				o.farm.Fatalf("order %d came twice", orders.Interval)
			} else if orders.Interval >= first {
				seen[orders.Interval] = true
			}
		case <-time.After(20 * time.Millisecond):
			o.sent++
			must(o.farm.T, o.farm.bus.Order(o.Link.ID(), bus.Orders{Interval: o.sent}))
		case <-deadline:
			o.farm.Fatal("the worker cannot be reached")
		}
	}
}

func TestAWorkerTakesOrdersReportsAndCommits(t *testing.T) {
	eitherNATS(t, func(f *farm) {
		heard := make(chan string, 1)
		must(f.T, f.bus.Hear(f.Context(), func(worker string, r bus.Report) { heard <- fmt.Sprint(worker, " ", r.Room) }))
		must(f.T, f.nats.Conn.Flush())
		w := f.obey(f.join("alpha", f.serve()))
		w.reach()
		must(f.T, w.Link.Report(bus.Report{Room: 7}))
		if got := await(f.T, heard); got != w.Link.ID()+" 7" || !strings.HasPrefix(got, "alpha-") {
			f.Errorf("heard %q from %s", got, w.Link.ID())
		}

		noise := make([]byte, 2<<20) // several chunks, even compressed
		_, _ = rand.Read(noise)
		r, want := bus.Range{Job: "job"}, tasks.Result{Stdout: hex.EncodeToString(noise)}
		must(f.T, w.Link.Commit(f.Context(), r, 3, want))
		records := 0
		must(f.T, f.bus.Read(f.Context(), r, 0, func(record bus.Record) error {
			got, _, err := f.bus.Load(f.Context(), record)
			if records++; len(got) != 1 || got[0].Stdout != want.Stdout || record.Indexes[0] != 3 {
				f.Errorf("rollouts %v have %d rows, and not the one that was sent", record.Indexes, len(got))
			}
			return err
		}))
		if records != 1 {
			f.Errorf("the log has %d records", records)
		}
	})
}

func TestAWorkerOutlivesItsServers(t *testing.T) {
	t.Parallel()
	eitherNATS(t, func(f *farm) {
		first, second := f.serve(), f.serve()
		w := f.obey(f.join("alpha", first, second))
		w.reach()
		first.Close()
		first.intercept(func(w http.ResponseWriter, _ *http.Request) bool { w.WriteHeader(http.StatusNotFound); return true })
		w.reach()
		second.wires.cut()
		w.reach()
		must(f.T, w.Link.Commit(f.Context(), bus.Range{Job: "job"}, 0, tasks.Result{}))
	})
}

func TestAWorkerLeavesAServerThatHasLostTheCluster(t *testing.T) {
	t.Parallel()
	f := newFarm(t, true)
	first := f.serve()
	w := f.obey(f.join("alpha", first, f.serve()))
	w.reach()
	first.cluster.Close()
	w.reach()
}

func TestARevokedTokenEndsTheLink(t *testing.T) {
	f := newFarm(t, false)
	s := f.serve()
	u := f.join("revocable", s)
	f.revoke()
	_, again := uplink.Join(t.Context(), f.client("revocable", s), nil)
	for _, err := range []error{await(t, u.Failed()), again} {
		if !strings.Contains(fmt.Sprint(err), "the token is revoked") {
			t.Errorf("got %v", err)
		}
	}
}

const instance = "AAAAAAAAAAAAAAAA"

func (f *farm) tunnel(s *server, token, instance string) (net.Conn, *http.Response, error) {
	socket, response, err := websocket.Dial(f.Context(), s.url+fleetwire.ConnectPath+"?instance="+instance, &websocket.DialOptions{HTTPClient: f.client(token, s).HTTP})
	if err != nil {
		return nil, response, err
	}
	stream := fleetwire.Stream(socket, time.Minute)
	f.Cleanup(func() { _ = stream.Close() })
	return stream, response, nil
}

// plain is an ordinary NATS client in a worker's tunnel. The channel has what NATS refuses, and the tunnel's end.
func (f *farm) plain(s *server, token string) (*nats.Conn, <-chan error) {
	stream, _, err := f.tunnel(s, token, instance)
	must(f.T, err)
	refusals := make(chan error, 8)
	conn, err := nats.Connect("", nats.InProcessServer(piped{stream}), nats.NoReconnect(), nats.Timeout(time.Minute), nats.CustomInboxPrefix(bus.Inbox(token+"-"+instance)),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { refusals <- err }),
		nats.ClosedHandler(func(*nats.Conn) { refusals <- net.ErrClosed }))
	must(f.T, err)
	f.Cleanup(conn.Close)
	return conn, refusals
}

func TestAWorkerHasOnlyItsOwnSubjects(t *testing.T) {
	eitherNATS(t, func(f *farm) {
		s := f.serve()
		conn, refusals := f.plain(s, "alpha")
		for _, subject := range []string{">", "$JS.>", "_INBOX.>", "rollfarm.v1.result.>", "rollfarm.v1.state.>", "rollfarm.v1.work.>", "rollfarm.v1.from.*.report",
			"rollfarm.v1.to.*.orders", "rollfarm.v1.to.beta-" + instance + ".orders"} {
			_, err := conn.SubscribeSync(subject)
			must(f.T, err)
			if err := await(f.T, refusals); !errors.Is(err, nats.ErrPermissionViolation) {
				f.Errorf("subscribing to %s gave %v", subject, err)
			}
		}
		for _, subject := range []string{"$JS.API.STREAM.PURGE.ROLLFARM_V1_RESULTS", "$JS.API.STREAM.MSG.GET.ROLLFARM_V1_STATE", "$JS.API.CONSUMER.CREATE.ROLLFARM_V1_RESULTS",
			"rollfarm.v1.state.tokens.x", "rollfarm.v1.work.job.0.0", "rollfarm.v1.ask.workers", "rollfarm.v1.from.beta-" + instance + ".report", "rollfarm.v1.to.beta-" + instance + ".orders"} {
			must(f.T, conn.PublishRequest(subject, conn.NewInbox(), []byte("{}")))
			if err := await(f.T, refusals); !errors.Is(err, nats.ErrPermissionViolation) {
				f.Errorf("publishing to %s gave %v", subject, err)
			}
		}

		const result = "rollfarm.v1.result.job.0.0"
		for _, msg := range []*nats.Msg{
			{Subject: result, Reply: "rollfarm.v1.state.tokens.x"},
			{Subject: result, Reply: "rollfarm.v1.to.beta-" + instance + ".orders"},
			{Subject: result, Reply: "$JS.API.STREAM.PURGE.ROLLFARM_V1_RESULTS"},
			{Subject: "rollfarm.v1.result.job.*.>"},
			{Subject: result, Header: nats.Header{"Nats-Rollup": {"all"}}},
			{Subject: result, Header: nats.Header{"Nats-Trace-Dest": {"rollfarm.v1.state.tokens.x"}}},
			{Subject: result, Header: nats.Header{"Rollfarm-Index": {"0"}, "Nats-Expected-Last-Subject-Sequence": {"9"}}},
		} {
			conn, refusals := f.plain(s, "alpha")
			must(f.T, conn.PublishMsg(msg))
			if err := await(f.T, refusals); !errors.Is(err, net.ErrClosed) {
				f.Errorf("%+v gave %v", msg, err)
			}
		}

		// Once this is stored, so is all that came before it.
		_, err := conn.Request("rollfarm.v1.result.last.0.0", nil, time.Minute)
		must(f.T, err)
		if logged, err := f.bus.Logged(f.Context(), "*"); err != nil || len(logged) != 1 || logged[0].Job != "last" {
			f.Errorf("the log has %v, %v", logged, err)
		}
		if _, _, err := bus.NewTable[any](f.bus, "tokens").Get(f.Context(), "x"); !errors.Is(err, fs.ErrNotExist) {
			f.Errorf("reading the table gave %v", err)
		}
	})
}

func TestAnIdIsBoundToItsToken(t *testing.T) {
	f := newFarm(t, false)
	s := f.serve()
	for _, bad := range []string{"", "A", "AAAAAAA.AAAAAAAA", "AAAAAAAAAAAAAAA*", "AAAAAAA-AAAAAAAA", instance + "A"} {
		if _, response, err := f.tunnel(s, "alpha", bad); err == nil || response.StatusCode != http.StatusBadRequest {
			t.Errorf("the instance %q gave %v", bad, err)
		}
	}
	pipe, _, err := f.nats.Admit(bus.Rights("alpha"))
	must(t, err)
	go func() { _, _ = io.WriteString(pipe, `CONNECT {"auth_token": "wrong"}`+"\r\n") }()
	must(t, pipe.SetReadDeadline(time.Now().Add(time.Minute)))
	if said, err := io.ReadAll(pipe); !strings.Contains(string(said), "Authorization Violation") {
		t.Errorf("a login without a pass gave %q, %v", said, err)
	}
}

func TestOrdersComeOnceThroughTwoTunnels(t *testing.T) {
	f := newFarm(t, true)
	s := f.serve()
	f.plain(s, "alpha")
	conn, _ := f.plain(s, "alpha")
	link, err := bus.NewLink(conn, "alpha-"+instance)
	must(t, err)
	f.obey(&uplink.Uplink{Link: link}).reach()
}

func TestTunnelsAreSmall(t *testing.T) {
	const tunnels = 1000
	f := newFarm(t, true)
	s := f.serve()
	used := func() uint64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapInuse + stats.StackInuse
	}
	before := used()
	var joining sync.WaitGroup
	for first := range 10 {
		joining.Go(func() {
			for i := first; i < tunnels; i += 10 {
				if err := f.greet(s, fmt.Sprintf("%016d", i)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	joining.Wait()
	cost := (used() - before) >> 20
	if t.Logf("%d tunnels take %d MiB, with their clients' WebSockets", tunnels, cost); cost > 150 {
		t.Error("that is too much")
	}
}

// greet logs in and commits without a NATS client, whose memory would count as the server's.
func (f *farm) greet(s *server, instance string) error {
	stream, _, err := f.tunnel(s, "alpha", instance)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(stream, "CONNECT {}\r\nSUB %s.1 1\r\nPUB rollfarm.v1.result.job.0.0 %[1]s.1 2000\r\n%2000s\r\n", bus.Inbox("alpha-"+instance), "")
	for said, buffer := "", make([]byte, 1024); err == nil && !strings.Contains(said, `"seq"`); {
		var n int
		n, err = stream.Read(buffer)
		said += string(buffer[:n])
	}
	return err
}
