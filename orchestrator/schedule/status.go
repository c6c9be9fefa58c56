package schedule

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	jobsTopic    = "jobs"
	workersTopic = "workers"
)

// The values of WorkerStatus.State.
const (
	WorkerReady    = "ready"
	WorkerDraining = "draining"
	WorkerSetAside = "set_aside"
)

// Progress is how one generation of a job stands.
type Progress struct {
	Job        string `json:"job"`
	Generation int64  `json:"generation"`
	tasks.Counts
	Running int `json:"running"`
	// Reason says why it gets no slots, if it does not.
	Reason string `json:"reason,omitempty"`
}

// WorkerStatus describes a worker that has joined.
type WorkerStatus struct {
	ID string `json:"id"`
	bus.Offer
	State   string    `json:"state"`
	Running int       `json:"running"`
	Joined  time.Time `json:"joined"`
	// LastFault is empty if it has finished a rollout since.
	LastFault string `json:"last_fault,omitempty"`
}

// Jobs asks the leading scheduler about a job, or about all if id is empty.
func Jobs(ctx context.Context, b *bus.Bus, id string) ([]Progress, error) {
	return bus.Ask[[]Progress](ctx, b, jobsTopic, id)
}

// Workers asks the leading scheduler for the workers.
func Workers(ctx context.Context, b *bus.Bus) ([]WorkerStatus, error) {
	return bus.Ask[[]WorkerStatus](ctx, b, workersTopic, "")
}

func (b *board) progress(id string) []Progress {
	var all []Progress
	for _, j := range b.jobs {
		if id == "" || id == j.id {
			p := Progress{Job: j.id, Generation: j.generation, Running: j.running, Reason: b.reason(j)}
			for _, counts := range j.counts {
				p.Merge(counts)
			}
			all = append(all, p)
		}
	}
	return all
}

func (b *board) reason(j *job) string {
	switch {
	case len(j.stalls) > 0:
		return "stalled, and nothing is lost: " + j.stalls[slices.Min(slices.Collect(maps.Keys(j.stalls)))].reason
	case j.waiting == 0:
		return ""
	case b.now.Before(b.opens):
		return "the scheduler has just started, and waits to hear what the workers are running"
	}
	if reason := b.unsuited(j); reason != "" || j.running > 0 {
		return reason
	}
	if reached(j.owner.running, j.terms.Quota) {
		return fmt.Sprintf("%s's other jobs use all of a quota of %d sandboxes", j.terms.Owner, j.terms.Quota)
	} else if j.waiting == len(j.resting) {
		return "its rollouts are about to be tried again after farm faults"
	}
	return "the workers that can run it are busy"
}

// unsuited says why no host can run a job, or is empty if one can.
func (b *board) unsuited(j *job) string {
	isolating, suited := 0, []*host(nil)
	for _, h := range b.hosts {
		if h.able(j) && !h.aside() {
			return ""
		} else if h.offer.Suits(j.terms) {
			suited = append(suited, h)
		} else if h.offer.Isolates(j.terms.Isolation) {
			isolating++
		}
	}
	switch i := slices.IndexFunc(suited, (*host).aside); {
	case len(b.hosts) == 0:
		return "no worker has joined; start one with `rollfarm worker`"
	case i >= 0:
		return fmt.Sprintf("the workers that could run it, such as %s, are set aside; `rollfarm workers` shows an admin why", suited[i].offer.Name)
	case suited != nil:
		return "the workers that could run it are draining"
	case isolating > 0:
		return fmt.Sprintf("no worker that could run it holds the secrets that it names (%s); start one with --secret", strings.Join(j.terms.Secrets, ", "))
	}
	return fmt.Sprintf("no worker offers %s isolation; start one where `rollfarm doctor` finds it, or lower environment.isolation", j.terms.Isolation)
}

func (h *host) state() string {
	if h.draining {
		return WorkerDraining
	} else if h.aside() {
		return WorkerSetAside
	}
	return WorkerReady
}

func (b *board) workers() []WorkerStatus {
	all := make([]WorkerStatus, 0, len(b.hosts))
	for _, h := range b.hosts {
		all = append(all, WorkerStatus{ID: h.id, Offer: h.offer, State: h.state(), Running: h.running(), Joined: h.joined.UTC(), LastFault: h.lastFault})
	}
	slices.SortFunc(all, func(x, y WorkerStatus) int { return cmp.Or(cmp.Compare(x.Name, y.Name), cmp.Compare(x.ID, y.ID)) })
	return all
}
