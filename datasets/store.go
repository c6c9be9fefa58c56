package datasets

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

// localStore is the tasks.Store of a job file on this host. It stores each source once.
type localStore struct {
	ctx     context.Context
	jobPath string
	blobs   blob.Sink
	files   map[filesKey][]tasks.File
	images  map[tasks.LocalImage]tasks.Image

	warnings []string
	// failure is the first error that was not the input's fault.
	failure error
}

type filesKey struct {
	path    string
	visible bool
}

func newLocalStore(ctx context.Context, jobPath string, blobs blob.Sink) *localStore {
	return &localStore{
		ctx: ctx, jobPath: jobPath, blobs: blobs,
		files: map[filesKey][]tasks.File{}, images: map[tasks.LocalImage]tasks.Image{},
	}
}

// path locates a path of the job file. It leaves ".." for the kernel, in case the job's folder is a link.
func (s *localStore) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	dir, _ := filepath.Split(s.jobPath)
	return dir + name
}

func (*localStore) Formats() []string { return formatNames() }

// Text returns what a file holds, for the keys that take text or {from: PATH}.
func (s *localStore) Text(name string) (string, error) {
	_, text, err := namedTextBound.read(s.path(name))
	if err != nil {
		return "", explain(err)
	}
	return string(text), nil
}

func (s *localStore) Files(name string, visible bool) ([]tasks.File, error) {
	key := filesKey{name, visible}
	if files, ok := s.files[key]; ok {
		return files, nil
	}
	job, _ := os.Stat(s.jobPath) // only for a warning
	var files []tasks.File
	err := walk(s.path(name), func(e treeEntry) error {
		if e.info.IsDir() && e.name != "." && holdsResults(e.path) {
			return fs.SkipDir
		}
		if visible && os.SameFile(job, e.info) {
			s.warnings = append(s.warnings, fmt.Sprintf(
				"%s: {from: %s} shows the agent this job file, with any tests and solutions in it; name a folder that holds only the agent's files", s.jobPath, name))
		}
		f, err := s.storeFile(e)
		files = append(files, f)
		return err
	})
	if err != nil {
		return nil, explain(err)
	}
	// A folder with content needs no entry, which would reset the mode of one like /tmp.
	if len(files) > 1 {
		files = files[1:]
	}
	s.files[key] = files
	return files, nil
}

// storeFile keeps only the executable bit of a mode, so that the umask does not change a job.
func (s *localStore) storeFile(e treeEntry) (f tasks.File, err error) {
	f = tasks.File{Path: e.name, Mode: 0o755}
	switch mode := e.info.Mode(); {
	case !utf8.ValidString(e.name + e.link):
		err = fmt.Errorf("the name or target of %q is not UTF-8; rename it", e.path)
	case mode.IsDir():
		f.Dir = true
	case e.link != "":
		f.Link, f.Mode = e.link, 0o777
	case mode.IsRegular():
		if mode&0o111 == 0 {
			f.Mode = 0o644
		}
		f.Blob, f.Size, err = s.putFile(e.path)
	default:
		err = fmt.Errorf("%s is not a file, a folder or a link; move it away", e.path)
	}
	return f, err
}

func (s *localStore) putFile(path string) (string, int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", 0, err
	}
	defer func() { _ = f.Close() }()
	return s.put(f)
}

// put tells a failure to read r from a failure to store it.
func (s *localStore) put(r io.Reader) (string, int64, error) {
	if s.failure != nil {
		return "", 0, s.failure
	}
	source := &watchedReader{ctx: s.ctx, r: r}
	digest, size, err := s.blobs.Put(s.ctx, source)
	if err != nil && source.err != nil {
		return "", 0, source.err
	} else if err != nil {
		s.failure = fmt.Errorf("store the job's files: %w", err)
	}
	return digest, size, err
}

type watchedReader struct {
	ctx context.Context
	r   io.Reader
	err error
}

func (w *watchedReader) Read(p []byte) (int, error) {
	if err := w.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := w.r.Read(p)
	if err != nil && err != io.EOF {
		w.err = err
	}
	return n, err
}

// holdsResults spots the output of a run, or a folder of nothing else.
// Storing it would change the job that is to be resumed.
func holdsResults(dir string) bool {
	if exists(filepath.Join(dir, "_job.yaml")) {
		return true
	}
	entries, _ := os.ReadDir(dir) // the walk reports a folder that cannot be read
	return len(entries) > 0 && !slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		return !e.IsDir() || !holdsResults(filepath.Join(dir, e.Name()))
	})
}

// treeEntry is something on disk. name is relative to the root of the walk, which is ".".
type treeEntry struct {
	path, name string
	info       fs.FileInfo
	link       string
}

// walk visits root and all below it in order of name. It follows root if that is a link, but no other.
func walk(root string, visit func(treeEntry) error) error {
	if _, err := os.Stat(root); err != nil {
		return err
	}
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return err
	}
	return filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		e := treeEntry{path: path}
		if e.name, err = filepath.Rel(root, path); err != nil {
			return err
		}
		if e.info, err = d.Info(); err != nil {
			return err
		}
		if d.Type() == fs.ModeSymlink {
			if e.link, err = os.Readlink(path); err != nil {
				return err
			}
		}
		return visit(e)
	})
}
