package uplink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"time"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
)

var errStalled = errors.New("the farm stopped answering")

// localError is a fault of this host, which waiting for the farm does not mend.
type localError struct{ error }

// persist repeats try through any outage. A try that does not call moved for a while is cut off. Each
// such try gives the next twice as long, since a server is silent while its own store moves a large blob.
func (s *Supply) persist(ctx context.Context, try func(ctx context.Context, moved func()) error) error {
	patience := s.patience
	var local localError
	var said time.Time
	err := client.Persist(ctx, func(err error) {
		if time.Since(said) > time.Minute {
			said = time.Now()
			s.log.Warn("waiting for the farm", "error", err)
		}
	}, func() error {
		server, limit := s.client.Server(), patience
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		watch := time.AfterFunc(limit, func() { cancel(errStalled) })
		defer watch.Stop()
		err := try(ctx, func() { watch.Reset(limit) })
		if errors.As(err, &local) {
			return nil
		} else if err != nil && errors.Is(context.Cause(ctx), errStalled) {
			s.client.GiveUpOn(server)
			patience = min(2*patience, time.Hour)
			return errStalled
		}
		return err
	})
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.Join(local.error, err)
}

func blobPath(digest string) string { return fleetwire.BlobsPath + url.PathEscape(digest) }

func missing(err error) bool {
	refusal, ok := errors.AsType[*client.Refusal](err)
	return ok && refusal.Status == http.StatusNotFound
}

// Download writes a blob, and goes on from where an outage cut it off. What it wrote is of no use
// unless it succeeds. The error wraps fs.ErrNotExist if the farm does not have the blob.
func (s *Supply) Download(ctx context.Context, digest string, w io.Writer) error {
	hash := sha256.New()
	to := &counted{to: io.MultiWriter(w, hash)}
	err := s.persist(ctx, func(ctx context.Context, moved func()) error {
		body, err := s.get(ctx, digest, to.written)
		if err != nil {
			return err
		}
		defer func() { _ = body.Close() }()
		_, err = io.Copy(to, moving{body, moved})
		return err
	})
	if missing(err) {
		err = fs.ErrNotExist
	} else if err == nil && fmt.Sprintf("sha256:%x", hash.Sum(nil)) != digest {
		err = errors.New("what the farm sent is damaged")
	}
	if err != nil {
		return fmt.Errorf("fetch %s from the farm: %w", digest, err)
	}
	return nil
}

// get returns a blob from an offset on.
func (s *Supply) get(ctx context.Context, digest string, offset int64) (io.ReadCloser, error) {
	server := s.client.Server()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server+blobPath(digest), nil)
	if err != nil {
		return nil, localError{err}
	}
	if offset > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	response, err := s.client.HTTP.Do(request)
	switch {
	case err != nil:
	case response.StatusCode == http.StatusPartialContent:
		return response.Body, nil
	case response.StatusCode == http.StatusRequestedRangeNotSatisfiable: // it broke off after the last byte
		return http.NoBody, response.Body.Close()
	case response.StatusCode == http.StatusOK: // a proxy may drop the range
		if _, err = io.CopyN(io.Discard, response.Body, offset); err == nil {
			return response.Body, nil
		}
		_ = response.Body.Close()
	default:
		err = client.ReadRefusal(response)
	}
	if client.Passing(err) && ctx.Err() == nil {
		s.client.GiveUpOn(server)
	}
	return nil, err
}

// Upload gives the farm a blob, unless it has it.
func (s *Supply) Upload(ctx context.Context, digest string, content io.ReaderAt, size int64) error {
	err := s.persist(ctx, func(ctx context.Context, moved func()) error {
		response, err := s.client.Do(ctx, http.MethodHead, blobPath(digest), "", nil)
		if missing(err) {
			response, err = s.client.Do(ctx, http.MethodPut, blobPath(digest), "application/octet-stream", moving{ours{io.NewSectionReader(content, 0, size)}, moved})
		}
		if err == nil {
			_ = response.Body.Close()
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("send %s to the farm: %w", digest, err)
	}
	return nil
}

// moving tells of each read that gets somewhere.
type moving struct {
	from  io.Reader
	moved func()
}

func (m moving) Read(p []byte) (int, error) {
	n, err := m.from.Read(p)
	if n > 0 {
		m.moved()
	}
	return n, err
}

// ours reads from this host's disk.
type ours struct{ from io.Reader }

func (o ours) Read(p []byte) (int, error) {
	n, err := o.from.Read(p)
	if err != nil && err != io.EOF {
		err = localError{err}
	}
	return n, err
}

// counted writes to this host's disk.
type counted struct {
	to      io.Writer
	written int64
}

func (c *counted) Write(p []byte) (int, error) {
	n, err := c.to.Write(p)
	if c.written += int64(n); err != nil {
		err = localError{err}
	}
	return n, err
}
