package orchestrator

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.temporal.io/sdk/client"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/store"
)

// JobFile is the copy of the job file in a job's folder.
const JobFile = "_job.yaml"

// maxUnfinished bounds one owner's jobs, each of which holds memory on a server.
const maxUnfinished = 1000

// A Farm's other errors wrap fs.ErrNotExist for an unknown job, or else will pass.
var (
	ErrKeyReused   = errors.New("that key was used for a different job; choose another key")
	ErrUnfinished  = errors.New("the job has not finished; wait for it or cancel it first")
	ErrTooManyJobs = fmt.Errorf("you have %d unfinished jobs; wait for some or cancel them", maxUnfinished)
)

// FarmConfig is what a Farm needs.
type FarmConfig struct {
	Temporal client.Client
	Bus      *bus.Bus
	// Results has a folder for each job. All servers share it.
	Results store.Store
	Plans   *plan.Reader
	// Alone says that no other server shares the bus, so that this one leads at once.
	Alone   bool
	Lease   time.Duration
	Metrics prometheus.Registerer
	Log     *slog.Logger
	// OnFatal hears that the farm must be closed and opened again.
	OnFatal func(error)
}

// Farm is one server's share in keeping many users' jobs. It is safe for concurrent use.
type Farm struct {
	config  FarmConfig
	server  *Server
	records *records
	stop    context.CancelFunc
	leading sync.WaitGroup
}

// OpenFarm starts the server's work. The context bounds only the start.
func OpenFarm(ctx context.Context, config FarmConfig) (*Farm, error) {
	err := pair(ctx, config.Bus, config.Results)
	if err != nil {
		return nil, err
	}
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, stop)()
	f := &Farm{config: config, stop: stop}
	if f.records, err = watchRecords(running, config.Bus); err == nil {
		f.server, err = Start(Config{
			Temporal: config.Temporal, Bus: config.Bus, Results: f.Results, Plans: config.Plans, records: f.records,
			Lease: config.Lease, Metrics: config.Metrics, Log: config.Log, OnFatal: config.OnFatal,
			OnStall: func(err error, tries int) { config.Log.Warn("a job is stalled", "error", err, "tries", tries) },
		})
	}
	if err != nil {
		stop()
		return nil, err
	}
	f.leading.Go(func() { f.campaign(running) })
	return f, nil
}

// Close leaves the jobs to other servers, or to the next start.
func (f *Farm) Close() {
	f.stop()
	f.leading.Wait()
	f.server.Stop()
}

// NewStream returns a reader of the jobs' results.
func (f *Farm) NewStream() *Stream {
	return &Stream{
		bus: f.config.Bus, plans: f.config.Plans, results: f.Results, record: f.records.get,
		tails: map[bus.Range]*tail{}, labels: map[labelledPart]label{},
	}
}

// Results returns a job's folder.
func (f *Farm) Results(id string) store.Store { return f.config.Results.Sub(id) }

// Submission is a job whose plan is stored and checked.
type Submission struct {
	// Plan is a digest, and Source the job file.
	Plan   string
	Source []byte
	// Key, if set, makes the same owner's later submissions with it find this job.
	Key   string
	Owner string
	// See bus.Terms.
	Priority, Concurrency, Quota int
}

func (s Submission) id() string {
	const length = 16
	if s.Key == "" {
		return strings.ToLower(rand.Text()[:length])
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", s.Owner, s.Key))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:length])
}

// Submit returns once the job is stored. It will then run, whatever is down at present.
func (f *Farm) Submit(ctx context.Context, s Submission) (status Status, created bool, err error) {
	id := s.id()
	r, err := f.records.get(ctx, id)
	if errors.Is(err, fs.ErrNotExist) {
		if err = f.create(ctx, id, s); err == nil || errors.Is(err, bus.ErrConflict) {
			created = err == nil
			r, err = f.records.get(ctx, id)
		}
	}
	if err != nil {
		return Status{}, false, err
	}
	if r.Job.Plan != s.Plan {
		return Status{}, false, ErrKeyReused
	}
	if created {
		f.config.Log.Info("job submitted", "job", id, "owner", s.Owner, "rollouts", r.Job.Rollouts)
		f.start(ctx, r)
	}
	return f.describe(ctx, id, r)[0], created, nil
}

func (f *Farm) create(ctx context.Context, id string, s Submission) error {
	if len(f.records.where(func(r record) bool { return r.Summary == nil && r.Job.Terms.Owner == s.Owner })) >= maxUnfinished {
		return ErrTooManyJobs
	}
	manifest, err := f.config.Plans.Manifest(ctx, s.Plan)
	if err != nil {
		return fmt.Errorf("%v", err) // a missing plan is no missing job
	}
	terms := bus.Terms{
		Owner: s.Owner, Priority: s.Priority, Concurrency: manifest.Agent.Concurrency(s.Concurrency), Quota: s.Quota,
		Submitted: time.Now().UTC(), Isolation: manifest.Isolation, Secrets: manifest.Agent.Secrets(),
	}
	job := Job{Identity: Identity{ID: id, Plan: s.Plan, RangeSize: DefaultRangeSize}, Name: manifest.Name, Rollouts: manifest.Rollouts, Terms: terms}
	results := f.Results(id)
	err = results.Create(ctx, JobFile, store.Bytes(s.Source))
	used := errors.Is(err, fs.ErrExist)
	if used {
		err = adopt(ctx, results, &job)
	}
	if errors.Is(err, ErrKeyReused) {
		return err
	} else if err != nil {
		return fmt.Errorf("use %s: %v", results, err)
	}
	if _, err = f.records.table.Swap(ctx, id, record{Version: recordVersion, Job: job}, 0); err == nil && used {
		err = results.Replace(ctx, JobFile, store.Bytes(s.Source)) // the one there may be from a submission that failed
	}
	return err
}

// adopt has a job carry on from the parts that an earlier one of its key left, whose record was lost.
func adopt(ctx context.Context, results store.Store, job *Job) error {
	earlier, err := Identify(ctx, results)
	if earlier == nil {
		return err
	} else if earlier.Plan != job.Plan {
		return ErrKeyReused
	}
	job.Identity = *earlier
	published, err := Survey(ctx, results, *job)
	if err == nil {
		job.Generation = published.Generation
	}
	return err
}

// start tries once to start a job's workflow. The leader tries again.
func (f *Farm) start(ctx context.Context, r record) {
	if r.Summary != nil {
		return
	}
	trying, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	if _, err := f.server.launch(trying, r.Job); err != nil && ctx.Err() == nil {
		f.config.Log.Warn("Temporal did not answer; it will be asked again", "job", r.Job.ID, "error", err)
	}
}

// Cancel stops a job. Rollouts without a result get cancelled rows. A finished job stays as it is.
func (f *Farm) Cancel(ctx context.Context, id string) (Status, error) {
	r, err := f.records.update(ctx, id, func(r *record) error {
		if r.Summary != nil || r.Cancelled {
			return errUnchanged
		}
		r.Cancelled = true
		return nil
	})
	if err != nil {
		return Status{}, err
	}
	return f.describe(ctx, id, r)[0], nil
}

// Retry runs again the rollouts of a finished job that were not scored, if it has any.
func (f *Farm) Retry(ctx context.Context, id string) (Status, error) {
	r, err := f.records.update(ctx, id, func(r *record) error {
		if r.Summary == nil {
			return ErrUnfinished
		} else if r.Summary.Scored == r.Job.Rollouts {
			return errUnchanged
		}
		r.Job.Generation++
		r.Cancelled, r.Summary = false, nil
		return nil
	})
	if err != nil {
		return Status{}, err
	}
	f.start(ctx, r)
	return f.describe(ctx, id, r)[0], nil
}
