package audit

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	maxRepositories   = 16
	maxRepositorySize = 4 << 30
	maxGitFiles       = 1_000_000

	historyAdvice = "Copy the checkout without .git and commit it afresh, or delete later refs and run " +
		"`git stash clear; git reflog expire --expire=now --all; git gc --prune=now`."
)

// findRepositories needs only a shell. It looks around the workdir, and near the root.
const findRepositories = `d=$PWD; while [ -n "$d" ]; do set -- "$@" "$d/.git"; d=${d%/*}; done
for top in /* "$PWD"; do
	case $top in /proc|/sys|/dev|/usr|/lib*|/bin|/sbin) [ "$top" = "$PWD" ] || continue; esac
	set -- "$@" "$top"/.git "$top"/*/.git "$top"/*/*/.git "$top"/*.git
done
for d in "$@" /.git /*.git /usr/src/*/.git; do
	if [ -f "$d" ]; then read -r _ to <"$d"; case $to in /*) d=$to;; *) d=${d%/*}/$to; esac; d=${d%/worktrees/*}; fi
	[ -d "$d/objects" ] && (cd "$d" && pwd -P)
done
exit 0`

func (s *subject) checkHistory(ctx context.Context, work knowledge) {
	if !slices.ContainsFunc(s.scorers, gradesFiles) && s.task.Files == nil && s.task.Environment.Setup == nil && reflect.ValueOf(s.task.Environment.Image).IsZero() {
		return // nothing could have put a repository there
	}
	telling := map[string]string{}
	for name, content := range work.solved {
		telling["the solution's "+name] = content
	}
	for _, score := range s.scorers {
		for _, f := range score.Files {
			telling["the hidden "+f.Path] = s.read(ctx, f)
		}
	}
	maps.DeleteFunc(telling, func(_, content string) bool { return strings.TrimSpace(content) == "" })
	err := s.inSandbox(ctx, func(box sandbox.Sandbox) error {
		var listing bytes.Buffer
		_, err := box.Exec(ctx, process.Command{Argv: []string{"sh", "-c", findRepositories}, Stdout: &listing, WallTime: cheatTime, Output: 1 << 20})
		folders := slices.Compact(slices.Sorted(strings.Lines(listing.String())))
		for _, folder := range folders[:min(len(folders), maxRepositories)] {
			err = errors.Join(err, s.checkRepository(ctx, box, strings.TrimSuffix(folder, "\n"), telling))
		}
		return err
	})
	if err != nil {
		s.note(History, "Look through its history yourself.", "the sandbox's repositories could not be read: %s", lastOf(err.Error(), 300))
	} else {
		s.pass(History)
	}
}

// inSandbox lends a fork that holds the task's files.
func (s *subject) inSandbox(ctx context.Context, use func(sandbox.Sandbox) error) error {
	defer s.hold()()
	snapshot, release, err := s.Snapshots.Acquire(ctx, s.task.Environment)
	if err != nil {
		return err
	}
	defer release()
	box, err := snapshot.Fork(ctx, sandbox.ForkOptions{})
	if err != nil {
		return err
	}
	info := snapshot.Info()
	site := layer.Site{Workdir: info.Workdir, UID: info.UID, GID: info.GID, Blobs: s.Blobs, ModTime: time.Now()}
	if err = layer.Put(ctx, box, site.Files(s.task.Files...)); err == nil {
		err = use(box)
	}
	return errors.Join(err, box.Destroy())
}

func (s *subject) checkRepository(ctx context.Context, box sandbox.Sandbox, folder string, telling map[string]string) error {
	repo, err := fetchRepository(ctx, box, folder, s.TempDir)
	if err != nil {
		return fmt.Errorf("%s: %w", folder, err)
	}
	defer repo.close()
	leaks, err := repo.leaks(ctx, telling)
	for _, leak := range leaks {
		s.find(History, historyAdvice, "%.200s holds %.400s", folder, leak)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", folder, err)
	}
	return nil
}

// fetchRepository copies a .git folder into one nameless file, so that no path of the guest's becomes one of the host's.
func fetchRepository(ctx context.Context, box sandbox.Sandbox, folder, tempDir string) (*repository, error) {
	spool, err := os.CreateTemp(tempDir, "rollfarm-git-")
	if err != nil {
		return nil, err
	}
	repo := &repository{spool: spool, files: map[string]*io.SectionReader{}}
	if err = os.Remove(spool.Name()); err == nil {
		err = box.Get(ctx, []string{folder}, maxRepositorySize, spool)
	}
	if err == nil {
		_, err = spool.Seek(0, io.SeekStart)
	}
	for archive := tar.NewReader(spool); err == nil; {
		var header *tar.Header
		if header, err = archive.Next(); errors.Is(err, io.EOF) {
			return repo, nil
		} else if err == nil && header.Typeflag == tar.TypeReg {
			var offset int64
			offset, err = spool.Seek(0, io.SeekCurrent)
			repo.files[strings.TrimPrefix(path.Join("/", header.Name), folder+"/")] = io.NewSectionReader(spool, offset, header.Size)
		}
		if len(repo.files) > maxGitFiles {
			err = errors.New("it has too many files")
		}
	}
	repo.close()
	return nil, err
}
