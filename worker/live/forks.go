package live

import (
	"cmp"
	"net/http"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/livewire"
)

var errRestored = livewire.SandboxBusy.Errorf("the sandbox was restored while this call was under way")

// restore leaves the sandbox as it was if the snapshot cannot be started.
func restore(c *call) error {
	var asked livewire.RestoreRequest
	if err := c.decode(&asked); err != nil {
		return err
	}
	b := c.box
	next, err := b.host.thawSnapshot(c.ctx, c.request, asked.Snapshot)
	if livewire.SnapshotNotFound.Has(err) {
		return livewire.SnapshotNotFound.Errorf("you have no snapshot %.200q on this sandbox's worker; if it has not expired, create a sandbox from it", asked.Snapshot)
	} else if err != nil {
		return err
	}
	b.mu.Lock()
	old := next
	if b.ended == nil {
		old, b.state = b.state, next
	}
	b.mu.Unlock()
	old.close(errRestored)
	return b.show(c.request, http.StatusOK)
}

func fork(c *call) error {
	var order livewire.ForkOrder
	if err := c.decode(&order); err != nil {
		return err
	}
	count, err := order.Copies()
	if err != nil {
		return err
	}
	var boxes []*box
	defer func() {
		for _, b := range boxes {
			b.abandon()
		}
	}()
	for _, id := range append(order.IDs, make([]string, count)...)[:count] {
		b, err := c.box.host.place(id, c.user)
		if err != nil {
			return err
		}
		boxes = append(boxes, b)
	}
	states, err := c.copies(count)
	if err != nil {
		return err
	}
	terms, forks := c.box.bequeath(order.SandboxTerms), livewire.Forks{Carries: c.carries()}
	for i, b := range boxes {
		b.begin(states[i], terms)
		description, ended := b.describe()
		forks.Sandboxes, err = append(forks.Sandboxes, description), cmp.Or(err, ended)
	}
	if boxes = nil; err != nil {
		return err
	}
	return c.reply(http.StatusCreated, forks)
}

// copies starts all of them, or none.
func (c *call) copies(count int) ([]*state, error) {
	saved, err := c.capture()
	if err != nil {
		return nil, err
	}
	defer saved.release()
	states := make([]*state, count)
	group, ctx := errgroup.WithContext(c.ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range states {
		group.Go(func() (err error) {
			if err = ctx.Err(); err == nil {
				states[i], err = saved.thaw(ctx)
			}
			return err
		})
	}
	if err = cmp.Or(group.Wait(), c.ctx.Err()); err != nil {
		for _, s := range states {
			if s != nil {
				s.close(err)
			}
		}
	}
	return states, err
}

// bequeath fills in what a fork's terms leave out.
func (b *box) bequeath(terms livewire.SandboxTerms) livewire.SandboxTerms {
	b.mu.Lock()
	defer b.mu.Unlock()
	terms.Lifetime = cmp.Or(terms.Lifetime, livewire.Seconds(b.lifetime.Seconds()))
	terms.IdleTimeout = cmp.Or(terms.IdleTimeout, livewire.Seconds(b.idle.Seconds()))
	if terms.Labels == nil {
		terms.Labels = b.labels
	}
	return terms
}
