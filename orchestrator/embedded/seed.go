package embedded

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"go.temporal.io/server/common/headers"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/cache"
)

// SeedTemporal puts an empty database in dir, unless it has one. It copies the one that kept holds, since making
// the tables is a quarter of Temporal's start. Should that fail, StartTemporal makes its own or says why it cannot.
func SeedTemporal(ctx context.Context, dir string, kept *cache.Cache) {
	path, err := filepath.Abs(filepath.Join(dir, databaseFile))
	if _, missing := os.Lstat(path); err != nil || missing == nil {
		return
	}
	name := "temporal-" + cache.Digest(headers.ServerVersion, clusterName, namespace)
	if sum, blank, _ := bytes.Cut(kept.Recall(name), []byte("\n")); string(sum) == checksum(blank) {
		if os.MkdirAll(dir, 0o700) == nil {
			_ = atomicfile.WriteBytes(path, 0o600, blank)
		}
	} else if createDatabase(path) == nil {
		if blank, err := os.ReadFile(path); err == nil {
			kept.Remember(ctx, name, append([]byte(checksum(blank)+"\n"), blank...))
		}
	}
}

func checksum(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }
