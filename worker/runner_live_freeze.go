package worker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// leastCopy is the least memory that a copy is expected to need.
const leastCopy = 128 << 20

// Frozen is the state that a live sandbox was in. It is safe for concurrent use.
type Frozen struct {
	*lineage
	capture sandbox.Snapshot
	// ports are those that the sandbox's network held, for its agent or for its grader.
	ports []int
	peak  int64
}

// Freeze saves the sandbox's state, and lets it run on.
func (s *Live) Freeze(ctx context.Context) (*Frozen, error) {
	s.alone.Lock()
	defer s.alone.Unlock()
	if s.closed {
		return nil, errClosed
	} else if wreck := s.wreck.Load(); wreck != nil {
		return nil, *wreck
	}
	ports := slices.Sorted(maps.Keys(s.box.ports.ports))
	s.box.disconnect()
	s.box.ports.close()
	capture, err := sandbox.Capture(ctx, s.box.Sandbox)
	if errors.Is(s.note(err), process.ErrBroken) {
		return nil, err
	}
	if lost := s.reconnect(ctx, ports); lost != nil {
		if err == nil {
			_ = capture.Close()
		}
		return nil, lost
	} else if err != nil {
		return nil, err
	}
	return &Frozen{s.hold(), capture, ports, s.peak.Load()}, nil
}

// reconnect gives back the network that a capture takes away.
func (s *Live) reconnect(ctx context.Context, ports []int) error {
	s.box.ports = &switchboard{box: s.box.Sandbox}
	for _, port := range ports {
		listener, err := s.box.ports.Listen(ctx, port)
		if scoring.Blame(err) != "" {
			// Or else an agent could earn a null by taking the port that its grader needs.
			return s.note(fmt.Errorf("%w: port %d cannot be opened again: %v", process.ErrBroken, port, err))
		} else if err != nil {
			return err
		}
		_ = listener.Close()
	}
	err := s.box.connect(ctx, agentGrant(s.Task(), s.life.rollout.Agent))
	s.session.Store(s.box.session)
	return err
}

// Thaw starts a sandbox in the saved state. Its errors are as for Open.
func (f *Frozen) Thaw(ctx context.Context) (*Live, error) {
	s, err := f.start(ctx, f.capture, min(max(2*f.peak, leastCopy), f.Task().Environment.Limits.Memory))
	if err != nil {
		return nil, err
	}
	s.peak.Store(f.peak)
	if err := s.reconnect(ctx, f.ports); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Capture describes what was saved.
func (f *Frozen) Capture() sandbox.Info { return f.capture.Info() }

// Close removes what was saved. Close the sandboxes that were thawed from it first.
func (f *Frozen) Close() error {
	defer f.release()
	return f.capture.Close()
}
