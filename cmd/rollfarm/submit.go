package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/orchestrator/api"
)

const (
	// transfers is how many files travel at once.
	transfers = 4
	// submitTimeout leaves the server time to check a plan of millions of tasks.
	submitTimeout = 15 * time.Minute
)

type submitCommand struct {
	remote  remoteFlags
	request api.JobRequest
	ending  endingFlags
}

func newSubmitCommand() *cobra.Command {
	s := &submitCommand{}
	cmd := &cobra.Command{
		Use:   "submit JOB",
		Short: "Send a job and its files to a farm, and print the job's id",
		Args:  takes(1, "one job file"),
		RunE:  func(cmd *cobra.Command, args []string) error { return s.run(cmd, args[0]) },
	}
	cmd.Flags().StringVar(&s.request.Key, "key", "", "submit the job only once for this `KEY`, however often the command is run")
	cmd.Flags().IntVar(&s.request.Priority, "priority", 0, "run before your jobs of a lower `N`, from -100 to 100")
	cmd.Flags().IntVar(&s.request.Concurrency, "concurrency", 0, "run up to `N` rollouts at once (default: your share of the farm)")
	s.ending.register(cmd)
	s.remote.register(cmd)
	return cmd
}

func (s *submitCommand) run(cmd *cobra.Command, jobPath string) error {
	if cmd.Flags().Changed("concurrency") && s.request.Concurrency < 1 {
		return usagef("--concurrency must be at least 1, not %d", s.request.Concurrency)
	}
	if max(s.request.Priority, -s.request.Priority) > 100 {
		return usagef("--priority must be from -100 to 100, not %d", s.request.Priority)
	}
	if cmd.Flags().Changed("key") && s.request.Key == "" {
		return usagef("--key is empty; give one, or leave it out")
	}
	farm, err := s.remote.connect(cmd)
	if err != nil {
		return err
	}
	ctx := cmd.Context()
	if err := s.send(ctx, farm, jobPath); err != nil {
		return err
	}
	// With a key, a request whose answer was lost can be made again.
	s.request.Key = cmp.Or(s.request.Key, rand.Text())
	var job api.Submitted
	err = farm.persist(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, submitTimeout)
		defer cancel()
		return farm.Call(ctx, http.MethodPost, "/v1/jobs", s.request, &job)
	})
	if err != nil && !errors.As(err, new(usageError)) {
		return fmt.Errorf("%w\nThe farm may have the job all the same. To be sure of just one, run the command again with --key %q", err, s.request.Key)
	} else if err != nil {
		return err
	}
	if !s.ending.json {
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), oneLine(job.ID)); err != nil {
			return err
		}
	}
	return s.ending.follow(cmd, farm, job.Status)
}

// send compiles the job, and uploads what the farm lacks of it.
func (s *submitCommand) send(ctx context.Context, farm *remote, jobPath string) error {
	dir, err := home.Open()
	if err != nil {
		return err
	}
	release, err := holdBlobs(dir)
	if err != nil {
		return err
	}
	defer release()
	compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
	if err != nil {
		return explain(err)
	}
	for _, warning := range compiled.Warnings {
		farm.display.notice("warning: " + warning)
	}
	needed, err := plan.Check(ctx, dir.Blobs(), compiled.Digest)
	if errors.Is(err, plan.ErrInvalid) {
		return usagef("a farm cannot take %s: %w", jobPath, err)
	} else if err != nil {
		return explain(err)
	}
	// As a blob, the file keeps its bytes, whatever its encoding.
	source, _, err := dir.Blobs().Put(ctx, bytes.NewReader(compiled.Source))
	if err != nil {
		return err
	}
	s.request.Plan, s.request.SourceBlob = compiled.Digest, source
	for digests := range slices.Chunk(append(needed, source), api.MaxDigests) {
		if err := farm.uploadMissing(ctx, dir.Blobs(), digests); err != nil {
			return err
		}
	}
	return nil
}

func (r *remote) uploadMissing(ctx context.Context, blobs blob.Source, digests []string) error {
	var missing api.Digests
	if err := r.call(ctx, http.MethodPost, "/v1/blobs/missing", api.Digests{Digests: digests}, &missing); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(transfers)
	for _, digest := range digests {
		// Our list decides, so that no server can ask for the files of another job.
		if slices.Contains(missing.Digests, digest) {
			group.Go(func() error { return r.persist(ctx, func() error { return r.upload(ctx, blobs, digest) }) })
		}
	}
	return group.Wait()
}

func (r *remote) upload(ctx context.Context, blobs blob.Source, digest string) error {
	f, err := blobs.Open(ctx, digest)
	if err != nil {
		return localError{err}
	}
	defer func() { _ = f.Close() }()
	ctx, guard, stop := unlessStalled(ctx)
	defer stop()
	response, err := r.Do(ctx, http.MethodPut, "/v1/blobs/"+digest, "application/octet-stream", guard(f))
	if refusal, ok := errors.AsType[*client.Refusal](err); ok && refusal.Status == http.StatusRequestEntityTooLarge {
		refusal.Detail = "a file of the job is too large for this farm: " + refusal.Detail
	}
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// stallTimeout leaves a server time to pass a large upload on to its bucket.
const stallTimeout = 10 * time.Minute

// unlessStalled returns a context that ends once no guarded reader has moved for a long time.
func unlessStalled(ctx context.Context) (_ context.Context, guard func(io.Reader) io.Reader, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := time.AfterFunc(stallTimeout, func() { cancel(errors.New("the transfer has stalled")) })
	guard = func(r io.Reader) io.Reader { return io.TeeReader(r, postponer{timer}) }
	return ctx, guard, func() {
		timer.Stop()
		cancel(nil)
	}
}

type postponer struct{ timer *time.Timer }

func (p postponer) Write(data []byte) (int, error) {
	p.timer.Reset(stallTimeout)
	return len(data), nil
}
