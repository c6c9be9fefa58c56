package datasets

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// directoryFormat is a way of writing one task as a folder. A job may name one
// such folder, or a folder of them.
type directoryFormat struct {
	name string
	// marker is the file that makes a folder one task.
	marker string
	// read fills in a tasks.Draft and returns what job.Resolve makes of it: the
	// draft's fields that are not zero merge over the job's, key by key. An
	// error is the input's fault, and the other folders are still read.
	read func(*taskFolder) (tasks.Task, error)
}

var directoryFormats = []directoryFormat{
	{name: "apps", marker: "question.txt", read: readAppsFolder},
	{name: "harbor", marker: "task.toml", read: readHarbor},
}

func (f *directoryFormat) detect(dir string) bool { return exists(dir + "/" + f.marker) }

// taskFolder is one task of a directoryFormat, and the means to read it.
type taskFolder struct {
	id string // the folder's own name
	// path locates the folder on this host, for reading and for messages.
	path string
	// name is the folder as a job file would write it. store.Files and
	// store.Image, which turn files into blobs, take paths that start with it.
	name  string
	store *localStore
	job   *tasks.Job
	// warn adds a line to the job's warnings, unless it is there.
	warn func(format string, args ...any)
}

// findTaskFolders returns the format of root and its tasks' folders, relative
// to it and in order of name. others are the folders in it that are no task.
func findTaskFolders(root, formatName string) (_ *directoryFormat, found, others []string) {
	entries, _ := os.ReadDir(root) // what is no readable folder is reported when it is opened as a file
	for i, f := range directoryFormats {
		if formatName != "" && formatName != f.name {
			continue
		}
		if isDir(root) && f.detect(root) {
			return &directoryFormats[i], []string{"."}, nil
		}
		others = nil
		for _, e := range entries {
			switch dir := root + "/" + e.Name(); {
			case strings.HasPrefix(e.Name(), ".") || !isDir(dir):
			case f.detect(dir):
				found = append(found, e.Name())
			case !holdsResults(dir):
				others = append(others, e.Name())
			}
		}
		if len(found) > 0 {
			return &directoryFormats[i], found, others
		}
	}
	return nil, nil, nil
}

// readFolders reports whether the dataset is of a directoryFormat, and reads it if so.
func (c *compiler) readFolders(ctx context.Context, dataset *tasks.Dataset) (bool, error) {
	layout, found, others := findTaskFolders(c.store.path(dataset.Path), dataset.Format)
	if layout == nil {
		return false, nil
	}
	if len(dataset.Columns) > 0 {
		c.faults.add(dataset.At.Errorf("%s tasks are folders, which have no columns; remove tasks.columns", layout.name))
		return true, nil
	}
	if len(others) > 0 {
		c.warn("%s: left out folders that are no %s task: %.300s", dataset.At, layout.name, strings.Join(others, ", "))
	}
	for i, sub := range found {
		folder := &taskFolder{name: strings.TrimRight(dataset.Path, "/"), store: c.store, job: c.job, warn: c.warn}
		if sub != "." {
			folder.name += "/" + sub
		}
		folder.path = c.store.path(folder.name)
		absolute, err := filepath.Abs(folder.path)
		if err != nil {
			return true, err
		}
		folder.id = filepath.Base(absolute)
		if dataset.Limit > 0 && int64(i) >= dataset.Limit {
			c.skipBeyondLimit(folder.id)
			continue
		}
		task, fault := layout.read(folder)
		if c.store.failure != nil {
			return true, c.store.failure
		}
		if err := c.addTask(ctx, tasks.Position{File: folder.path}, task, fault); err != nil {
			return true, err
		}
		if c.faults.full() || ctx.Err() != nil {
			break
		}
	}
	return true, ctx.Err()
}
