// Package lane takes the work of callers who are waiting straight to workers, past Temporal and the scheduler.
package lane

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/lru"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
	"github.com/rollfarm/rollfarm/tasks"
)

// Bounds on one call.
const (
	MaxBody      = 4 << 30
	maxItems     = 50_000
	maxItemBytes = 64 << 20
)

// preparedRoom bounds the bytes of tasks that are kept ready to send. A trainer may never send the same one twice.
const preparedRoom = 4 << 20

// These are the caller's to act on. Any other error is the farm's.
var (
	ErrInvalid   = errors.New("the request is not valid")
	ErrKeyReused = errors.New("the idempotency key was used for a different call; give each call its own")
	ErrTooLarge  = errors.New("the request is too large")
	ErrBusy      = errors.New("you have too much waiting at this server")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Hosts is a *direct.Hosts.
type Hosts interface {
	http.RoundTripper
	Suited(ctx context.Context, terms bus.Terms) ([]schedule.WorkerStatus, error)
}

// Config needs all but its last three fields.
type Config struct {
	Bus      *bus.Bus
	Hosts    Hosts
	Tasksets *tasksets.Sets
	// Runs gets a folder for each owner, and in that for each run.
	Runs store.Store
	// SpoolDir holds large calls, in files that have no name.
	SpoolDir string
	// RunCode is the environment of programs.
	RunCode tasks.Environment
	// Budget is shared with the server's other requests.
	Budget  *budget.Budget
	Metrics prometheus.Registerer
	Log     *slog.Logger
}

// Lane is safe for concurrent use.
type Lane struct {
	config   Config
	scores   *bus.Scores
	runs     *runs
	slots    *slots
	backlog  backlog
	prepared *lru.Cache[*preparedTask]
	// passing is for tasks that are loaded, and rows that are passed on.
	// A call may hold a part of config.Budget meanwhile.
	passing *budget.Budget
	items   *prometheus.CounterVec
	faults  prometheus.Counter
	stop    func()
}

// Open starts to write the runs' rows to Parquet, including those that another server left.
func Open(ctx context.Context, config Config) (*Lane, error) {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	config.Budget = cmp.Or(config.Budget, budget.New(budget.DefaultSize))
	scores, err := config.Bus.OpenScores(ctx)
	if err = cmp.Or(err, os.MkdirAll(config.SpoolDir, 0o700)); err != nil {
		return nil, err
	}
	l := &Lane{
		config: config, scores: scores, runs: newRuns(config, scores), slots: newSlots(), prepared: lru.New[*preparedTask](preparedRoom),
		passing: budget.New(budget.DefaultSize),
		items:   prometheus.NewCounterVec(prometheus.CounterOpts{Name: "rollfarm_lane_items_total", Help: "Completions scored on demand, by status."}, []string{"status"}),
		faults:  prometheus.NewCounter(prometheus.CounterOpts{Name: "rollfarm_lane_faults_total", Help: "Tries at an item or a program that a worker failed."}),
	}
	if config.Metrics != nil {
		config.Metrics.MustRegister(l.items, l.faults, prometheus.NewGaugeFunc(
			prometheus.GaugeOpts{Name: "rollfarm_lane_running", Help: "Items and programs that this server has at workers."}, l.slots.count))
	}
	collecting, cancel := context.WithCancel(ctx)
	var collector sync.WaitGroup
	collector.Go(func() { l.runs.keepCollecting(collecting) })
	l.stop = func() { cancel(); collector.Wait() }
	return l, nil
}

// Close writes the rows that have yet to be, if it can do so soon.
func (l *Lane) Close() {
	l.stop()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	l.runs.collectFresh(ctx)
}

// keyOf makes any texts into one word.
func keyOf(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return fmt.Sprintf("%x", sum[:16])
}

// scopeOf keeps what an image's tag means for as long as name lasts, or for a day without one.
// A build that failed is tried again after some minutes.
func scopeOf(owner, name string) lanewire.Scope {
	now := time.Now().UTC()
	id := "lane-" + keyOf(owner, cmp.Or(name, now.Format(time.DateOnly)))
	return lanewire.Scope{ID: id, Generation: now.Unix() / 300, Owner: owner}
}
