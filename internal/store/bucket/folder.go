package bucket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/smithy-go"
	"gocloud.dev/blob"
	"golang.org/x/sync/singleflight"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/store"
)

// slowestRate, in bytes a second, is what a transfer is given time for.
const slowestRate = 256 << 10

// link is what the folders of one bucket share.
type link struct {
	bucket  *blob.Bucket
	name    string
	timeout time.Duration
	// conditional is set once the store has been seen to refuse a name that is taken.
	conditional atomic.Bool
	probing     singleflight.Group
}

// call runs one request that moves size bytes, within a bounded time, and words its failure.
func (l *link) call(ctx context.Context, verb, key string, size int64, request func(context.Context) error) error {
	limit := l.timeout + time.Duration(size/slowestRate)*time.Second
	bounded, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := request(bounded)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		err = ctx.Err()
	case bounded.Err() != nil:
		err = fmt.Errorf("the store gave no answer in %v", limit)
	case hasCode(err, "NoSuchKey", "NotFound"): // but not NoSuchBucket, which says nothing of the file
		err = fs.ErrNotExist
	case hasCode(err, "PreconditionFailed") && verb == "create":
		err = fs.ErrExist
	case hasCode(err, "PreconditionFailed"):
		err = errors.New("the file was replaced meanwhile")
	default:
		err = cause(err)
	}
	return fmt.Errorf("%s s3://%s/%s: %w", verb, l.name, key, err)
}

func hasCode(err error, codes ...string) bool {
	answer, ok := errors.AsType[smithy.APIError](err)
	return ok && slices.Contains(codes, answer.ErrorCode())
}

// cause drops the layers of wrapping, with their request ids, that would fill a job's status.
func cause(err error) error {
	if answer, ok := errors.AsType[smithy.APIError](err); ok {
		return answer
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}

// folder is the keys that start with prefix, which is empty or ends in a slash.
type folder struct {
	*link
	prefix string
}

func (f folder) String() string { return strings.TrimSuffix("s3://"+f.name+"/"+f.prefix, "/") }

func (f folder) Sub(name string) store.Store { return f.sub(name) }

func (f folder) sub(name string) folder {
	return folder{f.link, strings.TrimPrefix(f.key(name)+"/", "/")}
}

func (f folder) key(name string) string { return path.Join("/", f.prefix, name)[1:] }

func (f folder) List(ctx context.Context, prefix string) (entries []store.Entry, err error) {
	if strings.Contains(prefix, "/") {
		return nil, nil
	}
	for token := blob.FirstPageToken; len(token) > 0; {
		var page []*blob.ListObject
		err := f.call(ctx, "list", f.prefix, 0, func(ctx context.Context) (err error) {
			page, token, err = f.bucket.ListPage(ctx, token, 1000, &blob.ListOptions{Prefix: f.prefix + prefix, Delimiter: "/"})
			return err
		})
		if err != nil {
			return nil, err
		}
		for _, object := range page {
			if name := strings.TrimPrefix(object.Key, f.prefix); !object.IsDir && name != "" && !strings.HasPrefix(name, atomicfile.TempPrefix) {
				entries = append(entries, store.Entry{Name: name, Size: object.Size, Modified: object.ModTime})
			}
		}
	}
	slices.SortFunc(entries, func(a, b store.Entry) int { return strings.Compare(a.Name, b.Name) })
	return entries, nil
}

func (f folder) Remove(ctx context.Context, name string) error {
	key := f.key(name)
	err := f.call(ctx, "remove", key, 0, func(ctx context.Context) error { return f.bucket.Delete(ctx, key) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
