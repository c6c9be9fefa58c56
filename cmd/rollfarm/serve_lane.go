//go:build linux

package main

import (
	"errors"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/orchestrator/lane"
	"github.com/rollfarm/rollfarm/tasks"
)

// openLane fills in what the server's flags say.
func (o *serveOptions) openLane(s *services, config lane.Config, blobs blob.Sink) (_ *lane.Lane, err error) {
	if o.runCode == "" {
		config.RunCode, err = datasets.InlineEnvironment("", nil)
	} else if config.RunCode, err = datasets.JobEnvironment(s.ctx, o.runCode, blobs); errors.As(err, new(*tasks.InputError)) {
		err = usageError{err}
	}
	if err != nil {
		return nil, err
	}
	config.Log = o.log
	l, err := lane.Open(s.ctx, config)
	if err == nil {
		s.onClose(l.Close)
	}
	return l, err
}
