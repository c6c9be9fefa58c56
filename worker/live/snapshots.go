package live

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker"
)

// maxSnapshots is how many one user may have on one worker.
const maxSnapshots = 256

// capture is a saved state. It stays while a snapshot names it or a sandbox runs from it.
type capture struct {
	host   *Host
	frozen *worker.Frozen
	jobs   []job
	users  atomic.Int64
}

// snapshot is a capture with a name. The Host's mu guards it.
type snapshot struct {
	livewire.SandboxSnapshot
	capture *capture
	expiry  *time.Timer
}

// capture returns one that the caller must release.
func (c *call) capture() (*capture, error) {
	h := c.box.host
	saved := &capture{host: h}
	err := c.alone(func(ctx context.Context) (err error) {
		h.mu.Lock()
		full := h.captured >= h.MaxSnapshotBytes
		h.mu.Unlock()
		if full {
			return h.noSpace()
		}
		if saved.frozen, err = c.live.Freeze(ctx); err == nil && c.live.Info().CapturesMemory {
			saved.jobs = c.jobs.save()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	size := saved.frozen.Capture().Size
	h.mu.Lock()
	if err = context.Cause(h.ctx); size > h.MaxSnapshotBytes {
		err = livewire.TooLarge.Errorf("the sandbox's state takes %s, and the worker has %s for all snapshots", humanize.IBytes(uint64(size)), humanize.IBytes(uint64(h.MaxSnapshotBytes)))
	} else if h.captured+size > h.MaxSnapshotBytes {
		err = h.noSpace()
	}
	if err == nil {
		h.captured += size
		h.open.Add(1)
	}
	h.mu.Unlock()
	if err != nil {
		_ = saved.frozen.Close()
		return nil, err
	}
	return saved.hold(), nil
}

func (h *Host) noSpace() error {
	return livewire.NoRoom.Errorf("the worker's %s for snapshots and forks are used up; delete some, or try again", humanize.IBytes(uint64(h.MaxSnapshotBytes)))
}

func (c *capture) hold() *capture {
	c.users.Add(1)
	return c
}

func (c *capture) release() {
	if c.users.Add(-1) > 0 {
		return
	}
	h, size := c.host, c.frozen.Capture().Size
	if err := c.frozen.Close(); err != nil {
		h.Log.Warn("could not remove a snapshot", "error", err)
	}
	h.mu.Lock()
	h.captured -= size
	h.mu.Unlock()
	h.open.Done()
}

func (c *capture) thaw(ctx context.Context) (*state, error) {
	live, err := c.frozen.Thaw(ctx)
	if err != nil {
		return nil, err
	}
	s := c.host.newState(live, c.hold())
	for _, j := range c.jobs {
		s.adopt(j)
	}
	return s, nil
}

func (h *Host) thawSnapshot(ctx context.Context, r *request, id string) (*state, error) {
	h.mu.Lock()
	s, err := h.findSnapshot(r, id)
	if err == nil {
		defer s.capture.hold().release()
	}
	h.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return s.capture.thaw(ctx)
}

// findSnapshot needs h.mu.
func (h *Host) findSnapshot(r *request, id string) (*snapshot, error) {
	if s := h.snapshots[id]; s != nil && r.mayHave(s.Owner) {
		return s, nil
	}
	return nil, livewire.NoSnapshot(id)
}

func saveSnapshot(c *call) error {
	lifetime, err := c.lifetime()
	if err != nil {
		return err
	}
	saved, err := c.capture()
	if err != nil {
		return err
	}
	defer saved.release()
	info, at, now := saved.frozen.Capture(), livewire.WorkerOf(c.box.id), time.Now().UTC()
	description, err := c.box.host.name(saved, livewire.SandboxSnapshot{
		// The same bytes are another snapshot under another task, for another user, or elsewhere.
		ID:    blob.Digest([]byte(cache.Digest([]any{info.Digest, c.live.Info().Digest, c.live.Task(), c.user, at}))),
		Owner: c.user, Sandbox: c.box.id, Worker: at, Carries: c.carries(), Size: info.Size,
		CreatedAt: now, ExpiresAt: now.Add(lifetime.Or(defaultLifetime)),
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, description)
}

// name keeps a capture until it expires. A snapshot that exists already lasts at least as long.
func (h *Host) name(saved *capture, description livewire.SandboxSnapshot) (livewire.SandboxSnapshot, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.snapshots[description.ID]; s != nil && s.expiry.Stop() {
		if description.ExpiresAt.After(s.ExpiresAt) {
			s.ExpiresAt = description.ExpiresAt
		}
		s.expiry.Reset(time.Until(s.ExpiresAt))
		return s.SandboxSnapshot, nil
	} else if s != nil {
		go s.capture.release() // it is expiring just now, and forget will find it replaced
		delete(h.snapshots, s.ID)
	}
	owned := 0
	for _, s := range h.snapshots {
		if s.Owner == description.Owner {
			owned++
		}
	}
	if owned >= maxSnapshots {
		return description, livewire.Quota.Errorf("you have the %d snapshots that a user may on one worker; delete some, or give them a shorter lifetime", maxSnapshots)
	} else if h.ctx.Err() != nil {
		return description, errStopped
	}
	s := &snapshot{SandboxSnapshot: description, capture: saved.hold()}
	s.expiry, h.snapshots[s.ID] = time.AfterFunc(time.Until(s.ExpiresAt), func() { h.forget(s) }), s
	return description, nil
}

func (h *Host) forget(s *snapshot) {
	h.mu.Lock()
	known := h.snapshots[s.ID] == s
	if known {
		s.expiry.Stop()
		delete(h.snapshots, s.ID)
	}
	h.mu.Unlock()
	if known {
		s.capture.release()
	}
}

func (h *Host) listSnapshots(r *request) error {
	list := livewire.SnapshotList{Snapshots: []livewire.SandboxSnapshot{}}
	h.mu.Lock()
	for _, s := range h.snapshots {
		if r.sees(s.Owner) {
			list.Snapshots = append(list.Snapshots, s.SandboxSnapshot)
		}
	}
	h.mu.Unlock()
	return r.reply(http.StatusOK, list)
}

// getSnapshot tells a server that the snapshot is here.
func (h *Host) getSnapshot(r *request) error {
	h.mu.Lock()
	_, err := h.findSnapshot(r, r.PathValue("id"))
	h.mu.Unlock()
	if err != nil {
		return err
	}
	return r.done()
}

func (h *Host) deleteSnapshot(r *request) error {
	h.mu.Lock()
	s, err := h.findSnapshot(r, r.PathValue("id"))
	h.mu.Unlock()
	if err != nil {
		return err
	}
	h.forget(s)
	return r.done()
}
