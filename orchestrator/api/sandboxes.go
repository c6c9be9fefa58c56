package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
	"github.com/rollfarm/rollfarm/tasks"
)

// placingTime is how long a creation goes on trying further workers that have no room.
const placingTime = 3 * time.Second

// sandboxes serves live sandboxes. It knows nothing that a restart would lose: each id names its worker.
type sandboxes struct {
	*server
	started time.Time
	// turn spreads new sandboxes over the workers.
	turn atomic.Uint64
	// heard has, for each worker, the time of its last answer.
	heard sync.Map
	// claiming keeps one server's claims on a quota from undoing each other.
	claiming [16]sync.Mutex
}

// keptOrder has its rollout as JSON.
type keptOrder struct {
	livewire.Order
	Rollout jsonio.Raw `json:"rollout"`
}

func (s *sandboxes) create(w http.ResponseWriter, r *http.Request) error {
	var order livewire.Order
	if err := livewire.Decode(r.Body, &order.SandboxRequest); err != nil {
		return err
	}
	ctx := r.Context()
	workers, err := s.source(ctx, &order)
	if err != nil {
		return err
	}
	// An environment may take minutes to build, and the task waits for that on disk.
	kept := &scratch.Spool{Dir: s.SpoolDir}
	defer kept.Close()
	rollout, err := kept.Add(func(w io.Writer) error { return jsonio.Encode(w, order.Rollout) })
	if err != nil {
		return err
	}
	order.Rollout = nil
	letGo(ctx)
	for i, began := 0, time.Now(); i < len(workers) && (i == 0 || time.Since(began) < placingTime); i++ {
		order.ID = livewire.NewID(workers[i])
		describe(ctx, order.ID, "")
		var made *io.SectionReader
		err = s.withinQuota(ctx, []string{order.ID}, func() (err error) {
			made, err = s.exchange(ctx, workers[i], "POST /v1/sandboxes",
				keptOrder{order, jsonio.Raw{From: scratch.Reread(rollout)}}, kept)
			return err
		})
		if err == nil {
			w.Header().Set("Location", "/v1/sandboxes/"+order.ID)
			return livewire.Write(w, http.StatusCreated, jsonio.Raw{From: made})
		}
		if livewire.SandboxLost.Has(err) || errors.Is(err, errUnreachable) {
			began, err = time.Now(), livewire.NoRoom.Errorf("the worker went away while it started the sandbox; try again")
		}
		if ctx.Err() != nil || livewire.AsFailure(err).Status < http.StatusInternalServerError {
			break
		}
	}
	return err
}

// source reads what the sandbox is to be made from, and returns the workers to try, in order.
func (s *sandboxes) source(ctx context.Context, order *livewire.Order) (workers []string, err error) {
	switch err = order.CheckSource(); {
	case err != nil:
	case order.Snapshot != "":
		worker, err := s.holderOf(ctx, order.Snapshot)
		return []string{worker}, err
	case order.Taskset != "":
		order.Rollout = new(tasks.Rollout)
		*order.Rollout, err = s.Tasksets.Rollout(ctx, access.From(ctx).User, order.Taskset, order.TaskID)
		if errors.Is(err, tasksets.ErrNoSet) || errors.Is(err, tasksets.ErrNoTask) {
			err = livewire.Invalid.Errorf("%v", err)
		}
	default:
		order.Rollout, err = s.inline(ctx, order.SandboxRequest)
		order.Environment, order.Task = nil, nil
	}
	if err != nil {
		return nil, err
	}
	floor := order.Rollout.Task.Environment.Isolation
	if own := order.Rollout.Task.Score.Environment; own != nil && !floor.Satisfies(own.Isolation) {
		floor = own.Isolation
	}
	suited, err := s.Hosts.Suited(ctx, bus.Terms{Isolation: floor})
	if err != nil {
		return nil, livewire.NoRoom.Errorf("%v", err)
	}
	workers = idsOf(suited)
	first := s.turn.Add(1) % uint64(len(workers))
	return slices.Concat(workers[first:], workers[:first]), nil
}

func idsOf(workers []schedule.WorkerStatus) (ids []string) {
	for _, w := range workers {
		ids = append(ids, w.ID)
	}
	slices.Sort(ids)
	return ids
}

func (s *sandboxes) inline(ctx context.Context, asked livewire.SandboxRequest) (*tasks.Rollout, error) {
	rollout, err := asked.Inline(ctx)
	if err != nil || rollout.Task.Environment.Image.Context == "" {
		return rollout, err
	}
	digest := rollout.Task.Environment.Image.Context
	if _, err = s.uploadsOf(ctx).Size(ctx, digest); errors.Is(err, fs.ErrNotExist) {
		err = livewire.Invalid.Errorf("image.context has not been uploaded; PUT it to /v1/blobs/%s", digest)
	}
	return rollout, err
}

func (s *sandboxes) fork(w http.ResponseWriter, r *http.Request) error {
	var order livewire.ForkOrder
	if err := livewire.Decode(r.Body, &order.ForkRequest); err != nil {
		return err
	}
	count, err := order.Copies()
	if err != nil {
		return err
	}
	ctx, id := r.Context(), r.PathValue("id")
	letGo(ctx)
	worker, err := s.reach(ctx, id)
	if err != nil {
		return err
	}
	for range count {
		order.IDs = append(order.IDs, livewire.NewID(worker))
	}
	kept := &scratch.Spool{Dir: s.SpoolDir}
	defer kept.Close()
	var forks *io.SectionReader // each repeats the task's prompt
	err = s.withinQuota(ctx, order.IDs, func() (err error) {
		forks, err = s.exchange(ctx, worker, "POST /v1/sandboxes/"+id+"/fork", order, kept)
		return err
	})
	if err != nil {
		return s.brokeOff(ctx, worker, err)
	}
	describe(ctx, id, "made "+strings.Join(order.IDs, " "))
	return livewire.Write(w, http.StatusCreated, jsonio.Raw{From: forks})
}

func (s *sandboxes) destroy(w http.ResponseWriter, r *http.Request) error {
	err := s.relay(w, r)
	if livewire.SandboxLost.Has(err) {
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	return err
}

func (s *sandboxes) list(w http.ResponseWriter, r *http.Request) error {
	all := livewire.SandboxList{Sandboxes: []livewire.Sandbox{}}
	lists, unreachable, err := askAll[livewire.SandboxList](r.Context(), s, "GET /v1/sandboxes")
	if err != nil {
		return err
	}
	for _, list := range lists {
		all.Sandboxes = append(all.Sandboxes, list.Sandboxes...)
	}
	slices.SortFunc(all.Sandboxes, func(a, b livewire.Sandbox) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	all.Unreachable = unreachable
	return livewire.Write(w, http.StatusOK, all)
}

func (s *sandboxes) listSnapshots(w http.ResponseWriter, r *http.Request) error {
	all := livewire.SnapshotList{Snapshots: []livewire.SandboxSnapshot{}}
	lists, unreachable, err := askAll[livewire.SnapshotList](r.Context(), s, "GET /v1/snapshots")
	if err != nil {
		return err
	}
	for _, list := range lists {
		all.Snapshots = append(all.Snapshots, list.Snapshots...)
	}
	slices.SortFunc(all.Snapshots, func(a, b livewire.SandboxSnapshot) int { return a.CreatedAt.Compare(b.CreatedAt) })
	all.Unreachable = unreachable
	return livewire.Write(w, http.StatusOK, all)
}

// holderOf finds the worker that has a snapshot of the caller's.
func (s *sandboxes) holderOf(ctx context.Context, snapshot string) (string, error) {
	if !blob.Valid(snapshot) {
		return "", livewire.NoSnapshot(snapshot)
	}
	holders, unreachable, err := askAll[struct{}](ctx, s, "GET /v1/snapshots/"+snapshot)
	for worker := range holders {
		return worker, nil
	}
	if err == nil && len(unreachable) > 0 {
		return "", livewire.FarmFault.Errorf("no worker that answers has the snapshot %s, but not all of them answer; try again", snapshot)
	}
	return "", cmp.Or(err, livewire.NoSnapshot(snapshot))
}

func (s *sandboxes) deleteSnapshot(w http.ResponseWriter, r *http.Request) error {
	worker, err := s.holderOf(r.Context(), r.PathValue("id"))
	if err == nil {
		err = s.ask(r.Context(), worker, "DELETE /v1/snapshots/"+r.PathValue("id"), nil, nil)
	}
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}
