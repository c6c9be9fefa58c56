package embedded

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"go.temporal.io/server/common/config"
	sqliteplugin "go.temporal.io/server/common/persistence/sql/sqlplugin/sqlite"
	"go.temporal.io/server/schema/sqlite"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
)

const databaseFile = "temporal-v1.db"

// openDatabase describes the database in dir, and first makes it if it is missing.
func openDatabase(dir string) (*config.SQL, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(dir, databaseFile)
	if _, err = os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		err = createDatabase(path)
	}
	return database(path, "wal", "normal"), err
}

// DropTemporal removes the database in dir, with SQLite's files beside it and any draft, and nothing else.
func DropTemporal(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, databaseFile) || strings.HasPrefix(name, atomicfile.TempPrefix) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
		}
	}
	return err
}

// createDatabase builds the schema under another name, so that a kill leaves
// all of it or none.
func createDatabase(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), atomicfile.TempPrefix)
	if err != nil {
		return err
	}
	draft := database(f.Name(), "off", "off")
	space, err := sqlite.NewNamespaceConfig(clusterName, namespace, false, nil)
	if err == nil {
		err = sqlite.SetupSchema(draft)
	}
	if err == nil {
		err = sqlite.CreateNamespaces(draft, space)
	}
	if err != nil {
		atomicfile.Discard(f)
		return err
	}
	return atomicfile.Publish(f, path)
}

func database(path, journal, synchronous string) *config.SQL {
	return &config.SQL{
		PluginName: sqliteplugin.PluginName,
		// The name becomes part of a URI, where '?', '#' and '%' mean something.
		DatabaseName: (&url.URL{Path: path}).EscapedPath(),
		ConnectAttributes: map[string]string{
			"mode": "rw", "journal_mode": journal, "synchronous": synchronous,
			// Temporal keeps a connection for each URI until the process ends, even
			// to a file since replaced. SQLite ignores a pragma that it does not know.
			"rollfarm_connection": "c" + rand.Text(),
		},
	}
}
