package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
)

const (
	sandboxIDs = 65536
	// rootsFirstID starts a range that no account or container engine uses.
	rootsFirstID = 0x5000_0000
)

// IDMap says who the users and groups of a sandbox are on the host.
type IDMap struct {
	UIDs, GIDs []syscall.SysProcIDMap
	// Helpers says that newuidmap and newgidmap must write it.
	Helpers bool
}

// Single reports whether root is the only user.
func (m IDMap) Single() bool { return len(m.UIDs) == 1 && m.UIDs[0].Size == 1 }

// ContiguousIDs maps a sandbox's ids to the host's from first on.
func ContiguousIDs(first int) IDMap {
	ids := []syscall.SysProcIDMap{{HostID: first, Size: sandboxIDs}}
	return IDMap{UIDs: ids, GIDs: ids}
}

// SandboxIDs is the widest map that this user can have. For root, it holds no id of the host's own.
var SandboxIDs = sync.OnceValue(func() IDMap {
	if os.Geteuid() == 0 {
		ours, _ := user.CurrentProcessUIDMap()
		for _, ids := range ours {
			if ids.ID <= rootsFirstID && ids.ID+ids.Count >= rootsFirstID+sandboxIDs {
				return ContiguousIDs(rootsFirstID)
			}
		}
	}
	m := IDMap{UIDs: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, GIDs: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}}
	uids, _ := user.CurrentUserSubUIDs()
	gids, _ := user.CurrentUserSubGIDs()
	_, noUIDs := exec.LookPath("newuidmap")
	_, noGIDs := exec.LookPath("newgidmap")
	if noUIDs == nil && noGIDs == nil && len(uids) > 0 && len(gids) > 0 && min(uids[0].Count, gids[0].Count) >= sandboxIDs-1 {
		m.Helpers = true
		m.UIDs = append(m.UIDs, syscall.SysProcIDMap{ContainerID: 1, HostID: int(uids[0].SubID), Size: sandboxIDs - 1})
		m.GIDs = append(m.GIDs, syscall.SysProcIDMap{ContainerID: 1, HostID: int(gids[0].SubID), Size: sandboxIDs - 1})
	}
	return m
})

func (m IDMap) write(pid int) error {
	proc := "/proc/" + strconv.Itoa(pid) + "/"
	var err error
	if m.Single() {
		err = os.WriteFile(proc+"setgroups", []byte("deny"), 0)
	}
	for kind, ranges := range map[string][]syscall.SysProcIDMap{"uid": m.UIDs, "gid": m.GIDs} {
		var text string
		for _, ids := range ranges {
			text += fmt.Sprintln(ids.ContainerID, ids.HostID, ids.Size)
		}
		if !m.Helpers {
			err = errors.Join(err, os.WriteFile(proc+kind+"_map", []byte(text), 0))
		} else if output, failed := exec.Command("new"+kind+"map", append([]string{strconv.Itoa(pid)}, strings.Fields(text)...)...).CombinedOutput(); failed != nil {
			err = errors.Join(err, fmt.Errorf("new%smap: %w: %s", kind, failed, output))
		}
	}
	return err
}

// StartGuest runs the guest program in dir, as PID 1 of new namespaces, and
// maps its users. It must wait for a word from us before it acts.
func (h *Host) StartGuest(ids IDMap, group *Group, dir, mode string, stdin io.Reader, files ...*os.File) (*Process, error) {
	guest, err := h.Guest()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(guest.Path, mode)
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.ExtraFiles = dir, []string{"GOMAXPROCS=1"}, stdin, files
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true, // it cannot see the keeper, and ends when what we hold open for it closes
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	// It starts before it has a user, and would lose its capabilities in the exec.
	for capability := uintptr(0); unix.Prctl(unix.PR_CAPBSET_READ, capability, 0, 0, 0) == nil; capability++ {
		cmd.SysProcAttr.AmbientCaps = append(cmd.SysProcAttr.AmbientCaps, capability)
	}
	p, err := h.StartIn(group, cmd)
	if err != nil {
		return nil, fmt.Errorf("make a user namespace: %w", err)
	}
	if err := ids.write(p.PID()); err != nil {
		p.Kill()
		return nil, fmt.Errorf("map a namespace's users: %w", err)
	}
	return p, nil
}

// runGuest runs one of the guest program's chores, on what input writes.
func (h *Host) runGuest(ids IDMap, dir, mode string, input func(io.Writer) error) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	p, err := h.StartGuest(ids, &Group{}, dir, mode, theirs)
	CloseFiles(theirs)
	if err != nil {
		return errors.Join(err, ours.Close())
	}
	if _, err = ours.Write([]byte{1}); err == nil {
		err = input(ours)
	}
	CloseFiles(ours)
	if errors.Is(err, syscall.EPIPE) { // it failed and will say why, or it needed no more
		err = nil
	}
	return errors.Join(err, p.Wait())
}

// Tree returns a cache entry whose folder "root" holds an unpacked image, with
// its owners mapped by ids, beside an empty "mnt". It is unpacked from inside,
// so no entry can write elsewhere.
func (h *Host) Tree(ctx context.Context, ids IDMap, digest string, writeTar func(context.Context, io.Writer) error) (*cache.Entry, error) {
	return h.Cache.Get(ctx, "tree-"+cache.Digest(digest, ids), func(dir string) error {
		root := filepath.Join(dir, "root")
		err := errors.Join(os.Chmod(dir, 0o755), os.Mkdir(filepath.Join(dir, "mnt"), 0o755), os.Mkdir(root, 0o755),
			os.Chmod(root, 0o755), os.Chown(root, ids.UIDs[0].HostID, ids.GIDs[0].HostID))
		if err == nil {
			err = h.runGuest(ids, dir, "unpack", func(w io.Writer) error { return writeTar(ctx, w) })
		}
		if err != nil {
			return fmt.Errorf("unpack the image: %w", err)
		}
		return nil
	})
}

// removeAsSandboxRoot removes a tree that holds other users' files, or folders that we may not write.
func (h *Host) removeAsSandboxRoot(dir string) error {
	return errors.Join(h.runGuest(SandboxIDs(), dir, "empty", func(io.Writer) error { return nil }), os.RemoveAll(dir))
}
