package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/api"
)

const (
	mirrorFile    = "_fetched.json"
	mirrorVersion = 1
	// mirrorRounds bounds the chase after parts that a retry is replacing.
	mirrorRounds = 50
)

// mirror is a folder that holds a copy of the results of a farm's job.
type mirror struct {
	Version int    `json:"version"`
	Job     string `json:"job"`
	Plan    string `json:"plan"`
	// Files are those in the folder, as the farm listed them.
	Files map[string]store.Entry `json:"files"`

	dir string
}

// openMirror takes a folder that is empty, or holds an earlier copy of the same job. The caller has locked it.
func openMirror(dir string, job orchestrator.Status) (*mirror, error) {
	m := &mirror{Version: mirrorVersion, Job: job.ID, Plan: job.Plan, Files: map[string]store.Entry{}, dir: dir}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool {
		return strings.HasPrefix(entry.Name(), atomicfile.TempPrefix) && os.Remove(m.path(entry.Name())) == nil
	})
	if len(entries) == 0 {
		return m, m.save()
	}
	var old mirror
	data, err := os.ReadFile(m.path(mirrorFile))
	if err != nil || json.Unmarshal(data, &old) != nil || old.Version != mirrorVersion || old.Job != job.ID || old.Plan != job.Plan {
		return nil, usagef("%s holds something other than a copy of this job; name a new or empty folder with --out", dir)
	}
	adopt := func(folder string, entries []fs.DirEntry) {
		for _, entry := range entries {
			if name := path.Join(folder, entry.Name()); api.IsResultFile(name) {
				m.Files[name] = store.Entry{} // matches nothing, so it is replaced or removed
				if info, err := entry.Info(); err == nil && info.Size() == old.Files[name].Size {
					m.Files[name] = old.Files[name]
				}
			}
		}
	}
	adopt("", entries)
	for _, table := range datasets.Tables {
		if folder := m.path(table.Folder()); !isMissing(folder) {
			sides, err := os.ReadDir(folder)
			if err = cmp.Or(err, removeUnfinished(folder)); err != nil {
				return nil, err
			}
			adopt(table.Folder(), sides)
		}
	}
	return m, nil
}

func (m *mirror) path(name string) string { return filepath.Join(m.dir, name) }

func (m *mirror) save() error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return atomicfile.WriteBytes(m.path(mirrorFile), 0o644, data)
}

func sameFile(a, b store.Entry) bool {
	return a.Name == b.Name && a.Size == b.Size && a.Modified.Equal(b.Modified)
}

// update ends only when the farm still has every file as it was fetched. Otherwise a
// retry could leave a rollout both in an old part and in a new one.
func (m *mirror) update(ctx context.Context, farm *remote) (err error) {
	defer func() { err = cmp.Or(err, m.save()) }()
	listed, err := m.list(ctx, farm)
	for round := 0; err == nil; round++ {
		if round == mirrorRounds {
			return errors.New("the job's parts keep being replaced; try again when its retry has got further")
		}
		before := listed
		if err := m.match(ctx, farm, before); err != nil {
			return errors.Join(err, m.save())
		}
		if listed, err = m.list(ctx, farm); err != nil {
			break
		}
		// Parts that came meanwhile can wait, unless the summary says that there are no more.
		_, sealed := before[orchestrator.SummaryFile]
		settled := !sealed || len(listed) == len(before)
		for name, file := range before {
			settled = settled && sameFile(file, listed[name]) && sameFile(file, m.Files[name])
		}
		if settled {
			break
		}
	}
	return err
}

func (m *mirror) list(ctx context.Context, farm *remote) (map[string]store.Entry, error) {
	var list api.FileList
	err := farm.call(ctx, http.MethodGet, jobURL(m.Job)+"/files", nil, &list)
	files := map[string]store.Entry{}
	for _, file := range list.Files {
		if api.IsResultFile(file.Name) { // and so no path that leads elsewhere
			files[file.Name] = file
		}
	}
	return files, err
}

// match makes the folder hold the listed files. The summary goes first and comes last, since it says that the rest is whole.
// For the same reason a part goes before its side files, and comes after them.
func (m *mirror) match(ctx context.Context, farm *remote, listed map[string]store.Entry) error {
	if maps.EqualFunc(m.Files, listed, sameFile) {
		return nil
	}
	names := slices.Sorted(maps.Keys(m.Files))
	slices.Reverse(names) // "part-" sorts after "_"
	for _, name := range append([]string{orchestrator.SummaryFile}, names...) {
		if name == orchestrator.SummaryFile || !m.holds(name, listed) || !m.holdsSides(name, listed) {
			if err := os.Remove(m.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			delete(m.Files, name)
		}
	}
	if err := m.save(); err != nil {
		return err
	}
	wanted := func(sides bool) (files []store.Entry) {
		for name, file := range listed {
			if strings.Contains(name, "/") == sides && !m.holds(name, listed) && m.holdsSides(name, listed) && name != orchestrator.SummaryFile {
				files = append(files, file)
			}
		}
		return files
	}
	err := m.fetch(ctx, farm, wanted(true)...)
	if err == nil {
		err = m.fetch(ctx, farm, wanted(false)...)
	}
	if summary, sealed := listed[orchestrator.SummaryFile]; err == nil && sealed && len(m.Files) == len(listed)-1 {
		err = m.fetch(ctx, farm, summary)
	}
	return err
}

func (m *mirror) holds(name string, listed map[string]store.Entry) bool {
	return listed[name].Name != "" && sameFile(m.Files[name], listed[name])
}

// holdsSides reports whether the folder has each side file that is listed for a part.
func (m *mirror) holdsSides(part string, listed map[string]store.Entry) bool {
	return !slices.ContainsFunc(datasets.Tables, func(table datasets.Table) bool {
		side := path.Join(table.Folder(), part)
		return listed[side].Name != "" && !m.holds(side, listed)
	})
}

// fetch passes over a file that is no longer as it was listed.
func (m *mirror) fetch(ctx context.Context, farm *remote, files ...store.Entry) error {
	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(transfers)
	for _, file := range files {
		group.Go(func() error {
			return farm.persist(ctx, func() error {
				fetched, err := m.download(ctx, farm, file)
				if fetched {
					mu.Lock()
					defer mu.Unlock()
					m.Files[file.Name] = file
				}
				return err
			})
		})
	}
	return group.Wait()
}

func (m *mirror) download(ctx context.Context, farm *remote, file store.Entry) (fetched bool, err error) {
	ctx, guard, stop := unlessStalled(ctx)
	defer stop()
	response, err := farm.Do(ctx, http.MethodGet, jobURL(m.Job)+"/files/"+file.Name, "", nil)
	if refusal, ok := errors.AsType[*client.Refusal](err); ok && refusal.Status == http.StatusNotFound {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.ContentLength >= 0 && response.ContentLength != file.Size {
		return false, nil
	}
	if err := store.Dir(filepath.Dir(m.path(file.Name))).Make(); err != nil {
		return false, localError{err}
	}
	err = atomicfile.Write(m.path(file.Name), 0o644, func(w io.Writer) error {
		n, err := io.Copy(w, io.LimitReader(guard(response.Body), file.Size+1))
		if err == nil && n != file.Size {
			err = io.ErrUnexpectedEOF
		}
		return err
	})
	if errors.As(err, new(*fs.PathError)) || errors.As(err, new(*os.LinkError)) {
		return false, localError{err}
	} else if err != nil {
		return false, fmt.Errorf("fetch %s: %w", file.Name, err)
	}
	return true, nil
}
