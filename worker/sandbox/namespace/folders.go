package namespace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/host"
)

// overlayMark is like the attributes with which an overlay marks a folder that hides the image's. Where
// its writable layer cannot hold them, removing, replacing or renaming a folder fails.
const overlayMark = "user.rollfarm.trial"

// tmpfsHoldsOverlayMarks is true since Linux 6.6. A memfd is a file of that file system.
func tmpfsHoldsOverlayMarks() bool {
	file, err := unix.MemfdCreate("trial", unix.MFD_CLOEXEC)
	if err != nil {
		return false
	}
	defer closeAll(file)
	return unix.Fsetxattr(file, overlayMark, []byte("y"), 0) == nil
}

// canBeUpperLayer tries in dir what an overlay needs of its writable layer. NFS and other overlays lack it.
func canBeUpperLayer(dir string) bool {
	trial, err := os.MkdirTemp(dir, "trial-")
	if err != nil {
		return false
	}
	defer func() { _ = os.RemoveAll(trial) }()
	file := filepath.Join(trial, "file")
	return errors.Join(
		unix.Setxattr(trial, overlayMark, []byte("y"), 0),
		os.WriteFile(file, nil, 0o600),
		unix.Renameat2(unix.AT_FDCWD, file, unix.AT_FDCWD, file+"-moved", unix.RENAME_WHITEOUT),
	) == nil
}

// newScratchFolders makes a template's wire.Environment.ScratchFolders, where it needs one.
func (r *Runtime) newScratchFolders() (dir string, remove func(), err error) {
	if !r.usesFolders {
		return "", func() {}, nil
	}
	if dir, err = filepath.Abs(filepath.Join(r.host.RunDir, "scratch-"+host.NewID())); err == nil {
		err = errors.Join(os.Mkdir(dir, 0o700), os.Chown(dir, r.ids.UIDs[0].HostID, r.ids.GIDs[0].HostID))
	}
	if err != nil {
		err = fmt.Errorf("make a folder for sandboxes' files: %w", err)
	}
	return dir, func() { _ = r.host.RemoveAll(dir) }, err
}
