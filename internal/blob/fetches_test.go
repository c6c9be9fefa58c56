package blob

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
)

func TestAWaiterTakesOverAFetchThatFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fetches Fetches
		dir, digest, fetched := Dir(t.TempDir()), Digest([]byte("x")), 0
		open := func(ctx context.Context, wantHit bool, wantErr error) {
			f, hit, err := fetches.Open(ctx, dir, digest, func() (*os.File, error) {
				if fetched++; fetched == 1 {
					<-ctx.Done()
					return nil, ctx.Err()
				}
				if _, _, err := dir.Put(ctx, strings.NewReader("x")); err != nil {
					return nil, err
				}
				return dir.Open(ctx, digest)
			})
			if _ = f.Close(); hit != wantHit || !errors.Is(err, wantErr) {
				t.Errorf("got %v, %v; want %v, %v", hit, err, wantHit, wantErr)
			}
		}
		first, giveUp := context.WithCancel(t.Context())
		go open(first, false, context.Canceled)
		synctest.Wait()
		go open(t.Context(), false, nil)
		go open(t.Context(), false, nil)
		synctest.Wait()
		giveUp()
		synctest.Wait()
		if open(t.Context(), true, nil); fetched != 2 {
			t.Errorf("it was fetched %d times, want 2", fetched)
		}
	})
}
