package plan

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/rollfarm/rollfarm/internal/blob"
)

const (
	// maxJSON bounds the manifest, the environments and each chunk, and so one task.
	maxJSON = 256 << 20
	// maxDecoded bounds what the structures of one such blob take in memory, apart from their text.
	maxDecoded = 256 << 20
	maxNesting = 16
	anySize    = -1
)

// Each of these is shared by all checks, so that many at once take no more memory than a large one.
var (
	jsonRoom    = semaphore.NewWeighted(maxJSON)
	decodedRoom = semaphore.NewWeighted(maxDecoded)
)

// load decodes a blob into a value, and calls inspect while the memory is still accounted for.
func (c *check) load(ctx context.Context, digest string, into any, inspect func() error) error {
	if !blob.Valid(digest) {
		return invalid("%.80q is not a digest", digest)
	}
	f, err := c.source.Open(ctx, digest)
	if err != nil {
		return unavailable(digest, err)
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return unavailable(digest, err)
	}
	if info.Size() > maxJSON {
		return invalid("blob %s is larger than %d MiB; give a task fewer or smaller cases, or move its data to `files`",
			digest, maxJSON>>20)
	}
	if err := jsonRoom.Acquire(ctx, info.Size()); err != nil {
		return err
	}
	defer jsonRoom.Release(info.Size())
	data, err := readJSON(f, digest)
	if errors.Is(err, errDamaged) {
		return fmt.Errorf("check the plan: %s is damaged; remove it and submit the job again", f.Name())
	} else if err != nil {
		return unavailable(digest, err)
	}
	weight, ok := weigh(data)
	if !ok {
		return invalid("blob %s holds too many values, or nests them too deeply", digest)
	}
	if err := decodedRoom.Acquire(ctx, weight); err != nil {
		return err
	}
	defer decodedRoom.Release(weight)
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields() // a worker would pass over what a newer client meant
	if err := decoder.Decode(into); err != nil {
		return invalid("blob %s: %.200v", digest, err)
	}
	if len(bytes.Trim(data[decoder.InputOffset():], " \t\r\n")) > 0 {
		return invalid("blob %s goes on after its JSON", digest)
	}
	return cmp.Or(inspect(), c.blobFault)
}

func unavailable(digest string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return invalid("blob %s is missing; upload it first", digest)
	}
	return fmt.Errorf("check the plan: %w", err)
}

// lightLists are the keys of the long lists of a plan, whose items are all small once decoded.
var lightLists = []string{"files", "solution_files", "cases", "rows", "chunks", "fail_to_pass", "pass_to_pass"}

// weigh estimates, from above, the memory that JSON would be decoded into. It must come
// first: the two bytes "0," in a list of tasks already make the decoder add a whole Task.
func weigh(data []byte) (weight int64, ok bool) {
	const member, lightItem, item = 32, 256, 2048
	costs := []int64{0} // of one more value, in each list or object that is open
	var key []byte
	for i := 0; i < len(data); i++ {
		switch data[i] {
		case '"':
			start := i + 1
			for i++; i < len(data) && data[i] != '"'; i++ {
				if data[i] == '\\' {
					i++
				}
			}
			key = data[start:min(i, len(data))]
		case '{':
			costs, weight = append(costs, member), weight+member
		case '[':
			cost := int64(item)
			if slices.ContainsFunc(lightLists, func(name string) bool { return name == string(key) }) {
				cost = lightItem
			}
			costs, weight = append(costs, cost), weight+cost
		case '}', ']':
			costs = costs[:max(1, len(costs)-1)]
		case ',':
			weight += costs[len(costs)-1]
		}
		if weight > maxDecoded || len(costs) > maxNesting {
			return 0, false
		}
	}
	return weight, true
}

// need notes a blob that the plan names.
func (c *check) need(digest string, size int64) {
	switch claimed, known := c.sizes[digest]; {
	case !known && len(c.blobs) >= maxBlobs:
		c.blobFault = invalid("it names more than %d files; put them in an image", maxBlobs)
	case !known:
		c.blobs, c.sizes[digest] = append(c.blobs, digest), size
	case claimed == anySize:
		c.sizes[digest] = size
	case size != anySize && size != claimed:
		c.blobFault = invalid("blob %s is said to have both %d and %d bytes", digest, claimed, size)
	}
}

// findFiles makes sure that each blob is there, at the size that a worker will count on.
func (c *check) findFiles(ctx context.Context) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for _, digest := range c.blobs {
		if groupCtx.Err() != nil {
			break
		}
		group.Go(func() error {
			size, err := sizeOf(groupCtx, c.source, digest)
			if err != nil {
				return unavailable(digest, err)
			}
			if claimed := c.sizes[digest]; claimed != anySize && claimed != size {
				return invalid("blob %s has %d bytes, not %d", digest, size, claimed)
			}
			return nil
		})
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

func sizeOf(ctx context.Context, source blob.Source, digest string) (int64, error) {
	if shelf, ok := source.(interface {
		Size(context.Context, string) (int64, error)
	}); ok {
		return shelf.Size(ctx, digest) // opening would fetch it
	}
	f, err := source.Open(ctx, digest)
	if err != nil {
		return 0, err
	}
	defer func() { _ = f.Close() }()
	return f.Seek(0, io.SeekEnd)
}
