package bus

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

// Terms say where a job's rollouts may run, and how it shares the farm.
type Terms struct {
	Owner string `json:"owner,omitempty"`
	// Priority orders one owner's jobs: the higher goes first.
	Priority int `json:"priority,omitempty"`
	// Concurrency bounds the job's running rollouts, and Quota those of all its owner's jobs. Zero is no bound.
	Concurrency int       `json:"concurrency,omitempty"`
	Quota       int       `json:"quota,omitempty"`
	Submitted   time.Time `json:"submitted,omitzero"`

	Isolation tasks.Isolation `json:"isolation,omitempty"`
	// Secrets names the keys that a worker must hold.
	Secrets []string `json:"secrets,omitempty"`
}

// Demand is an entry of the work queue: the rollouts that a range still lacks.
// Each replaces the range's last one.
type Demand struct {
	Range
	Terms Terms  `json:"terms"`
	Plan  string `json:"plan"`
	Size  int64  `json:"size"`
	// Missing has a bit for each rollout of the range, as of the log's record at Through.
	Missing Bits   `json:"missing"`
	Through uint64 `json:"through"`
	// Quiet says that the whole log was read just now, so what is missing is not in it.
	Quiet bool `json:"quiet,omitempty"`
	// Stretches is empty if all of the rollouts may be taken to share one environment.
	Stretches []Stretch    `json:"stretches,omitempty"`
	Counts    tasks.Counts `json:"counts"`
	// Withdrawn asks that the range's running rollouts be stopped.
	Withdrawn bool `json:"withdrawn,omitempty"`
	// Stall says why results cannot be stored. While it is set, the job gets no more slots.
	Stall string `json:"stall,omitempty"`
}

// Stretch names the environment of the rollouts from First up to the next stretch's.
type Stretch struct {
	First       int64  `json:"first"`
	Environment string `json:"environment"`
}

// Bits is a set of small numbers.
type Bits []byte

// Has reports whether i is in the set.
func (b Bits) Has(i int64) bool { return i/8 < int64(len(b)) && b[i/8]&(1<<(i%8)) != 0 }

// Add puts i into the set.
func (b *Bits) Add(i int64) {
	for int64(len(*b)) <= i/8 {
		*b = append(*b, 0)
	}
	(*b)[i/8] |= 1 << (i % 8)
}

// Post returns once the demand is in the work queue.
func (b *Bus) Post(ctx context.Context, d Demand) error {
	data, err := json.Marshal(d)
	if err == nil {
		_, err = b.js.Publish(bounded(ctx), workPrefix+d.key(), data)
	}
	if err != nil {
		return fmt.Errorf("add to the work queue: %w", err)
	}
	return nil
}

// Demanded lists the ranges that have an entry in the work queue.
func (b *Bus) Demanded(ctx context.Context) ([]Range, error) {
	return b.ranges(ctx, workStream, workPrefix, "*")
}

// WatchDemands returns the work queue's entries, and passes on later ones until ctx ends.
func (b *Bus) WatchDemands(ctx context.Context, later func(Demand)) (present []Demand, err error) {
	var last uint64
	err = each(ctx, b.work, workPrefix+">", 0, func(msg *jetstream.RawStreamMsg) error {
		var d Demand
		if last = msg.Sequence; json.Unmarshal(msg.Data, &d) == nil {
			present = append(present, d)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return present, follow(ctx, b.work, workPrefix+">", last, func(msg *jetstream.RawStreamMsg) {
		var d Demand
		if json.Unmarshal(msg.Data, &d) == nil { // its range posts another
			later(d)
		}
	})
}
