package api

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// MaxDigests is the most that one request may ask about.
const MaxDigests = 1000

// Digests names some blobs.
type Digests struct {
	Digests []string `json:"digests" maxItems:"1000" nullable:"false"`
}

type uploadInput struct {
	Digest string `path:"digest" pattern:"^sha256:[0-9a-f]{64}$"`
	StreamedBody
}

func (s *server) addBlobs() {
	operation(s, "POST /v1/blobs/missing", "findMissingBlobs", "Say which of these blobs you have yet to upload", rule{role: access.User, quiet: true},
		func(ctx context.Context, in *struct{ Body Digests }) (*reply[Digests], error) {
			if i := slices.IndexFunc(in.Body.Digests, func(digest string) bool { return !blob.Valid(digest) }); i >= 0 {
				return nil, problem(http.StatusUnprocessableEntity, "digests[%d] is no digest; write sha256: and 64 hex digits in lower case", i)
			}
			missing, err := s.uploadsOf(ctx).missing(ctx, in.Body.Digests)
			return &reply[Digests]{Digests{missing}}, err
		})
	operation(s, "PUT /v1/blobs/{digest}", "putBlob", "Upload a blob",
		rule{role: access.User, maxBody: s.MaxBlobBytes, streamed: true, target: "digest"},
		func(ctx context.Context, in *uploadInput) (*struct{}, error) {
			_, _, err := s.uploadsOf(ctx).Put(ctx, blob.Verify(in.body, in.Digest, func(got string) error {
				return problem(http.StatusUnprocessableEntity, "the body's digest is %s, and not %s; nothing was kept", got, in.Digest)
			}))
			return nil, err
		}, func(op *huma.Operation) {
			op.RequestBody = &huma.RequestBody{Content: media("application/octet-stream", binary())}
		})
}

// uploads is the shelf as one user sees it: with only what that user has sent in full.
// To know a digest is thus no way to read another's hidden tests, or to learn that they exist.
type uploads struct {
	shelf *blob.Shelf
	// marks has an empty file for each blob.
	marks store.Store
}

func (s *server) uploadsOf(ctx context.Context) uploads {
	return uploads{s.Blobs, s.Store.Sub("uploads-v1").Sub(access.From(ctx).User)}
}

func markOf(digest string) string { return strings.TrimPrefix(digest, "sha256:") }

// Put implements blob.Sink.
func (u uploads) Put(ctx context.Context, r io.Reader) (string, int64, error) {
	digest, size, err := u.shelf.Put(ctx, r)
	if err == nil {
		if err = u.marks.Create(ctx, markOf(digest), store.Bytes(nil)); errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	return digest, size, err
}

// Open implements blob.Source.
func (u uploads) Open(ctx context.Context, digest string) (*os.File, error) {
	if err := u.checkMark(ctx, digest); err != nil {
		return nil, err
	}
	return u.shelf.Open(ctx, digest)
}

// Size lets plan.Check find a blob without fetching it.
func (u uploads) Size(ctx context.Context, digest string) (int64, error) {
	if err := u.checkMark(ctx, digest); err != nil {
		return 0, err
	}
	return u.shelf.Size(ctx, digest)
}

func (u uploads) checkMark(ctx context.Context, digest string) error {
	if !blob.Valid(digest) {
		return fs.ErrNotExist
	}
	mark, err := u.marks.Open(ctx, markOf(digest))
	if err != nil {
		return err
	}
	return mark.Close()
}

func (u uploads) missing(ctx context.Context, digests []string) ([]string, error) {
	present := make([]bool, len(digests))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, digest := range digests {
		group.Go(func() error {
			_, err := u.Size(ctx, digest)
			if present[i] = err == nil; errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			return err
		})
	}
	err := group.Wait()
	missing := []string{}
	for i, digest := range digests {
		if !present[i] {
			missing = append(missing, digest)
		}
	}
	return missing, err
}
