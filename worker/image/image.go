// Package image turns what a job says of its image into a root filesystem.
//
// An image is a stack of uncompressed layers in the host's cache, which images
// share. It is flattened only as a runtime reads it.
package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"path/filepath"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// defaultWorkdir stands in for an image's "/" too: changes are carried to
// the grader from the workdir, and from "/" they would include its tools.
const defaultWorkdir = "/workspace"

// Config is what an image says about running it.
type Config struct {
	Env     map[string]string `json:"env,omitempty"`
	Workdir string            `json:"workdir,omitempty"`
	User    string            `json:"user,omitempty"`
}

// For returns the config with an environment's own settings laid over it.
func (c Config) For(env tasks.Environment) Config {
	merged := Config{Env: map[string]string{}, Workdir: cmp.Or(env.Workdir, c.Workdir), User: cmp.Or(env.User, c.User)}
	if merged.Workdir == "" || merged.Workdir == "/" && env.Workdir == "" {
		merged.Workdir = defaultWorkdir
	}
	maps.Copy(merged.Env, c.Env)
	maps.Copy(merged.Env, env.Env)
	return merged
}

// Image is a sandbox.Root, held in the cache.
type Image struct {
	Config  Config
	Origins Origins
	stack
	held []io.Closer
}

// CacheDir is the folder that holds the image's first layer: all of a Debian image.
func (i *Image) CacheDir() string {
	if len(i.stack) == 0 {
		return ""
	}
	return filepath.Dir(i.stack[0].file.Name())
}

// Close lets the cache evict the image.
func (i *Image) Close() error { return closeAll(i.held) }

func closeAll(held []io.Closer) (err error) {
	for _, closer := range held {
		err = errors.Join(err, closer.Close())
	}
	return err
}

// stack is a sandbox.Root made of layers, lowest first.
type stack []layer

func (s stack) isFlat() bool { return len(s) == 1 && s[0].flat }

// Digest implements sandbox.Root.
func (s stack) Digest() string {
	if s.isFlat() {
		return s[0].Content
	}
	contents := make([]string, len(s))
	for i, l := range s {
		if contents[i] = l.Content; l.undated {
			contents[i] += " " + fixedTime.Format(time.DateOnly)
		}
	}
	return "sha256:" + cache.Digest(formatVersion, contents)
}

// WriteTar implements sandbox.Root.
func (s stack) WriteTar(ctx context.Context, w io.Writer) error {
	if s.isFlat() {
		_, err := io.CopyBuffer(w, io.NewSectionReader(s[0].file, 0, math.MaxInt64), make([]byte, 256<<10))
		return err
	}
	root := newDir(owner{})
	if err := s.layOver(root); err != nil {
		return err
	}
	return writeDiff(ctx, w, nil, root)
}

func (s stack) layOver(root *node) error {
	for _, l := range s {
		if err := root.apply(l.file); err != nil {
			return err
		}
		if l.undated {
			root.each("/", func(_ string, _ slot, n *node) { n.modTime = fixedTime })
		}
	}
	return nil
}

// Store builds images and keeps them in the host's cache. Debian images need
// only Host. A Store resolves each tag once for each job.
type Store struct {
	Host *host.Host
	// Policy is nil only where a program builds images of its own choice, and runs no job.
	Policy *Policy
	// Blobs holds archives, directories and build contexts.
	Blobs blob.Source
	// Runtime runs RUN and setup.
	Runtime sandbox.Runtime
	// Network is for those commands. Nil means that they have none.
	Network Network
	// PinDir, if set, keeps what each tag meant, so that a resumed job runs the same bytes.
	PinDir string
	// Fleet is nil on a host that works alone.
	Fleet Fleet
	// Meter may be nil.
	Meter *cache.Meter

	mu   sync.Mutex
	tags map[[2]string]*resolvedTag // by job and tag

	pauses pauses
}

// Network gives a build's sandbox its proxy, until stop is called. Commands find it through env.
type Network func(ctx context.Context, box sandbox.Sandbox) (env map[string]string, stop func(), err error)

// Open returns the image that source names, building it on first use.
func (s *Store) Open(ctx context.Context, source tasks.Image) (*Image, error) {
	return s.PrepareFor(ctx, Job{}, tasks.Environment{Image: source}, nil)
}

// PrepareFor returns the root of a job's environment: its image, what its setup leaves
// and its harness. Commands run on the store's Runtime, or else on fallback.
func (s *Store) PrepareFor(ctx context.Context, job Job, env tasks.Environment, fallback sandbox.Runtime) (*Image, error) {
	b := &build{Store: s, ctx: ctx, job: job, runtime: s.Runtime, limits: buildLimits(env.Limits)}
	if b.runtime == nil {
		b.runtime = fallback
	}
	root, err := b.open(env.Image)
	if err == nil && len(env.Setup) > 0 {
		err = root.setUp(env)
	}
	if err == nil && env.Harness != nil {
		err = during("the agent's image", root.addHarness(*env.Harness))
	}
	if err != nil {
		_ = closeAll(b.held)
		return nil, cmp.Or(ctx.Err(), err)
	}
	return &Image{Config: root.config, Origins: b.origins, stack: root.stack, held: b.held}, nil
}

// build is one call of PrepareFor. It holds all that it has opened.
type build struct {
	*Store
	ctx     context.Context
	job     Job
	origins Origins
	runtime sandbox.Runtime
	limits  tasks.Limits
	held    []io.Closer
}

func (b *build) open(source tasks.Image) (*stage, error) {
	switch {
	case source.Ref != "":
		st, err := b.pull(source.Ref)
		return st, during("image "+source.Ref, err)
	case source.Archive != "":
		st, err := b.load(source.Archive)
		return st, during("the image's archive", err)
	case source.Dir != "":
		file, err := b.blob(source.Dir)
		if err != nil {
			return nil, err
		}
		st := b.newStage(Config{}, layer{manifest: manifest{Content: source.Dir}, file: file, undated: true})
		return st, during("the image's folder", st.check())
	case source.Dockerfile != "":
		return b.dockerfile(source)
	}
	return b.debian(source.Debian, source.Packages)
}

// failf is a failure that the environment's definition causes.
func failf(format string, args ...any) error {
	return &sandbox.BuildError{Reason: fmt.Sprintf(format, args...)}
}

// during names the step that failed. Rows show a BuildError's Reason alone, so it goes in there.
func during(step string, err error) error {
	if failure, ok := errors.AsType[*sandbox.BuildError](err); ok {
		return &sandbox.BuildError{Reason: step + ": " + failure.Reason, OnThisHost: failure.OnThisHost}
	} else if err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}
