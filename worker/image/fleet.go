package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/rollfarm/rollfarm/internal/fleetwire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// maxFailure is how much of a failed build's reason other hosts are told, in bytes.
const maxFailure = 16 << 10

// Fleet is how the hosts of a farm come to run the same bytes.
type Fleet interface {
	// Agree returns the fleet's answer. If there is none yet, work may be called to give it.
	Agree(ctx context.Context, q fleetwire.Question, work func() (fleetwire.Answer, error)) (fleetwire.Answer, error)
	Upload(ctx context.Context, digest string, content io.ReaderAt, size int64) error
	// Download checks the digest. Its error wraps fs.ErrNotExist if the farm has no such blob.
	Download(ctx context.Context, digest string, w io.Writer) error
}

// Job is whom an image is for. Tags keep their meaning for the job, and a failed build stands for one generation.
type Job struct {
	ID         string
	Generation int64
	// Owner is the farm's user whose job it is.
	Owner string
}

// Origins is all that could have made an image turn out otherwise.
type Origins struct {
	tags   []pin
	layers []builtLayer
}

type pin struct {
	tag    name.Reference
	digest name.Digest
}

type builtLayer struct{ name, content string }

var errUndecided = errors.New("the fleet has no build of it")

// Suits reports whether a job would get the same image, and may have it, without reading any of it.
func (s *Store) Suits(ctx context.Context, job Job, origins Origins) bool {
	b := &build{Store: s, ctx: ctx, job: job}
	defer func() { _ = closeAll(b.held) }()
	for _, p := range origins.tags {
		if _, digest, _, err := b.lookUp(p.tag); err != nil || digest.DigestStr() != p.digest.DigestStr() {
			return false
		}
	}
	for _, l := range origins.layers {
		if content, err := b.agree(l.name, "", func() (string, error) { return "", errUndecided }); err != nil || content != l.content {
			return false
		}
	}
	return true
}

// agree returns the fleet's value for a key, other than lost. One host calls work for it.
func (b *build) agree(key, lost string, work func() (string, error)) (string, error) {
	q := fleetwire.Question{Key: key, Lost: lost, Scope: fmt.Sprint(b.job.ID, " ", b.job.Generation)}
	answer, err := b.Fleet.Agree(b.ctx, q, func() (fleetwire.Answer, error) {
		value, err := work()
		if failure, ok := errors.AsType[*sandbox.BuildError](err); ok && !failure.OnThisHost && b.ctx.Err() == nil {
			return fleetwire.Answer{Failure: strings.ToValidUTF8(failure.Reason[:min(len(failure.Reason), maxFailure)], "")}, nil
		}
		return fleetwire.Answer{Value: value}, err
	})
	if err == nil && answer.Value == "" {
		err = failf("%s", answer.Failure)
	}
	return answer.Value, err
}

// pinned returns what a tag means for the job on every host. One of them calls ask.
func (b *build) pinned(tag name.Reference, ask func() (name.Digest, error)) (name.Digest, error) {
	digest, err := b.agree("tag "+b.job.ID+" "+tag.Name(), "", func() (string, error) {
		found, err := ask()
		return found.DigestStr(), err
	})
	return tag.Context().Digest(digest), err
}

// shared is cached for a layer that no two builds make alike. Other steps need no sharing, since
// they give the same bytes on any host; so do the layers of a registry.
func (b *build) shared(name string, write func(tar io.Writer) error) (layer, error) {
	if b.Fleet == nil {
		return b.cached(name, write)
	}
	l, content, err := b.fleetsLayer(name, "", write)
	if errors.Is(err, fs.ErrNotExist) && content != "" {
		b.Host.Notice("warning: the farm has lost the layer " + content + ", so it is built again")
		l, content, err = b.fleetsLayer(name, content, write)
	}
	b.origins.layers = append(b.origins.layers, builtLayer{name, content})
	return l, err
}

func (b *build) fleetsLayer(name, lost string, write func(tar io.Writer) error) (l layer, content string, err error) {
	content, err = b.agree(name, lost, func() (string, error) {
		if l, err = b.cached(name, write); err != nil {
			return "", err
		}
		info, err := l.file.Stat()
		if err != nil {
			return "", err
		}
		return l.Content, b.Fleet.Upload(b.ctx, l.Content, l.file, info.Size())
	})
	if err != nil || l.Content == content {
		return l, content, err
	}
	if own, ok := b.present(name, content); ok {
		return own, content, nil
	}
	l, err = b.cached(layerName("fleet", content), func(tar io.Writer) error { return b.Fleet.Download(b.ctx, content, tar) })
	l.fetched = true
	return l, content, err
}
