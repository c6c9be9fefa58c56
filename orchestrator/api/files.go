package api

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// taggedBytes is how much of a file's end its ETag covers. That is where a part describes its rows.
const taggedBytes = 64 << 10

var (
	filePattern  = regexp.MustCompile(`^(part-[\d-]{1,64}\.parquet|_summary\.json|_job\.yaml)$`)
	contentTypes = map[string]string{".parquet": "application/vnd.apache.parquet", ".json": "application/json", ".yaml": "application/yaml"}
)

// IsResultFile reports whether a job's file of this name is served.
func IsResultFile(name string) bool {
	folder, part, inside := strings.Cut(name, "/")
	if !inside {
		return filePattern.MatchString(name)
	}
	return strings.HasPrefix(part, "part-") && filePattern.MatchString(part) &&
		slices.ContainsFunc(datasets.Tables, func(table datasets.Table) bool { return table.Folder() == folder })
}

// resultFiles returns the files of a job's folder that are served. Those of side tables are named FOLDER/PART.
func resultFiles(ctx context.Context, results store.Store) ([]store.Entry, error) {
	all, err := results.List(ctx, "")
	if err != nil {
		return nil, err
	}
	files, parts := []store.Entry{}, map[string]bool{}
	for _, entry := range all {
		if IsResultFile(entry.Name) {
			files, parts[entry.Name] = append(files, entry), true
		}
	}
	// A side file comes before its part, so each of those parts has its own by now.
	for _, table := range datasets.Tables {
		sides, err := results.Sub(table.Folder()).List(ctx, "part-")
		if err != nil {
			return nil, err
		}
		for _, entry := range sides {
			if parts[entry.Name] {
				entry.Name = table.Folder() + "/" + entry.Name
				files = append(files, entry)
			}
		}
	}
	return files, nil
}

// FileList is a job's files, by name.
type FileList struct {
	Files []store.Entry `json:"files" nullable:"false"`
}

type fileInput struct {
	ID   string `path:"id"`
	Name string `path:"name"`
}

type sideFileInput struct {
	ID    string `path:"id"`
	Table string `path:"table"`
	Name  string `path:"name"`
}

func (s *server) addFiles() {
	read := rule{role: access.Viewer, target: "id"}
	operation(s, "GET /v1/jobs/{id}/files", "listFiles", "List a job's files, even while it runs", read, s.listFiles)
	download := func(op *huma.Operation) {
		content := map[string]*huma.MediaType{}
		for _, contentType := range contentTypes {
			content[contentType] = &huma.MediaType{Schema: binary()}
		}
		op.Responses = map[string]*huma.Response{
			"200": {Description: "The file", Content: content}, "206": {Description: "The range", Content: content}, "default": problemResponse(s),
		}
	}
	operation(s, "GET /v1/jobs/{id}/files/{name}", "getFile", "Download a file, or a Range of it", read, s.getFile, download)
	operation(s, "GET /v1/jobs/{id}/files/{table}/{name}", "getSideFile", "Download a file of a side table", read,
		func(ctx context.Context, in *sideFileInput) (*huma.StreamResponse, error) {
			return s.getFile(ctx, &fileInput{ID: in.ID, Name: in.Table + "/" + in.Name})
		}, download)
}

func (s *server) listFiles(ctx context.Context, in *jobInput) (*reply[FileList], error) {
	job, err := s.job(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	files, err := resultFiles(ctx, s.Farm.Results(job.ID))
	return &reply[FileList]{FileList{files}}, err
}

func (s *server) getFile(ctx context.Context, in *fileInput) (*huma.StreamResponse, error) {
	job, err := s.job(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	var file store.File
	if err = fs.ErrNotExist; IsResultFile(in.Name) {
		file, err = s.Farm.Results(job.ID).Open(ctx, in.Name)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, problem(http.StatusNotFound, "job %s has no file %q; /v1/jobs/%[1]s/files lists them", job.ID, access.Redact(in.Name))
	} else if err != nil {
		return nil, err
	}
	// A retry replaces parts. The tag comes from the open file, so it is always that of the bytes which are sent.
	tag := sha256.New()
	if _, err := io.Copy(tag, io.NewSectionReader(file, max(0, file.Size()-taggedBytes), min(file.Size(), taggedBytes))); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &huma.StreamResponse{Body: func(c huma.Context) {
		defer func() { _ = file.Close() }()
		r, w := humago.Unwrap(c)
		w.Header().Set("Content-Type", contentTypes[path.Ext(in.Name)])
		w.Header().Set("ETag", fmt.Sprintf(`"%d-%x"`, file.Size(), tag.Sum(nil)[:12]))
		http.ServeContent(w, r, "", time.Time{}, io.NewSectionReader(&readAhead{ctx: ctx, file: file}, 0, file.Size()))
	}}, nil
}

// readAhead turns small reads in a row into ever larger ones, since each is a request to a bucket. It ends with ctx.
type readAhead struct {
	ctx    context.Context
	file   store.File
	start  int64
	buffer []byte
}

func (r *readAhead) ReadAt(data []byte, offset int64) (n int, err error) {
	for n < len(data) {
		at := offset + int64(n)
		if err := r.ctx.Err(); err != nil {
			return n, err
		} else if at >= r.file.Size() {
			return n, io.EOF
		}
		if at < r.start || at >= r.start+int64(len(r.buffer)) {
			size := min(int64(max(len(data)-n, 4*len(r.buffer))), 4<<20, r.file.Size()-at)
			buffer := make([]byte, size)
			if read, err := r.file.ReadAt(buffer, at); read < len(buffer) {
				return n, err
			}
			r.start, r.buffer = at, buffer
		}
		n += copy(data[n:], r.buffer[at-r.start:])
	}
	return n, nil
}
