package guest

import (
	"archive/tar"
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// An exact tar is one that saveFiles writes for restoreFiles. It also has named
// pipes, and each entry but a whiteout has this record, so no name is mistaken for one.
const detailsRecord = "ROLLFARM.details"

// maxExtents keeps the record within the size that a tar reader takes.
const maxExtents = 10_000

// details are what a tar header cannot say of a file.
type details struct {
	// Size is set for a file with holes. The entry then holds only its Extents, each an offset and a length.
	Size    int64      `json:"size,omitempty"`
	Extents [][2]int64 `json:"extents,omitempty"`
	// Attributes are the extended ones, other than the overlay's.
	Attributes map[string][]byte `json:"attributes,omitempty"`
}

// isKernels reports whether name is a folder that every sandbox is given anew.
func isKernels(name string) bool { return name == "dev" || name == "proc" || name == "sys" }

// saveFiles writes all that commands have done to files, as an exact tar.
func (a *agent) saveFiles(limit int64, to io.Writer) error {
	_ = a.confine.freeze(true) // without a cgroup, files are read while they may change
	defer func() { _ = a.confine.freeze(false) }()
	buffered := bufio.NewWriterSize(to, 32<<10)
	p := packer{agent: a, view: &a.plain, out: tar.NewWriter(buffered), left: limit, inodes: map[[2]uint64]string{}, exact: true}
	if err := p.changed(".", ".", true); err != nil {
		return err
	}
	own, err := listDir(p.root, "dev")
	for _, name := range own {
		if err == nil && !isProvidedDevice(name) {
			err = p.whole("dev/"+name, "dev/"+name)
		}
	}
	if err != nil {
		return err
	}
	return errors.Join(p.out.Close(), buffered.Flush())
}

// restoreFiles lays an exact tar over a new sandbox.
func (a *agent) restoreFiles(from io.Reader) error {
	// Start-up makes a few files, which the saved sandbox may have removed.
	var made []string
	_ = fs.WalkDir(a.upper.FS(), ".", func(name string, _ fs.DirEntry, _ error) error {
		if name != "." && !isKernels(name) {
			made = append(made, name)
		}
		return nil
	})
	u := unpacker{root: a.plain.root, written: map[string]bool{}, exact: true}
	for _, name := range made {
		if _, err := a.lower.Lstat(name); err != nil {
			if err := u.root.RemoveAll(name); err != nil {
				return err
			}
		}
	}
	return u.all(from)
}

// exactFile writes a regular file without its holes.
func (p *packer) exactFile(header *tar.Header, f *os.File) error {
	d := details{Extents: dataExtents(f, header.Size), Attributes: readAttributes(f)}
	var parts []io.Reader
	var held int64
	for _, extent := range d.Extents {
		// A running process may have shortened it since.
		parts = append(parts, io.LimitReader(io.MultiReader(io.NewSectionReader(f, extent[0], extent[1]), zeros{}), extent[1]))
		held += extent[1]
	}
	if held < header.Size {
		d.Size, header.Size = header.Size, held
	} else {
		d.Extents = nil
	}
	d.attach(header)
	if err := p.header(header); err != nil {
		return err
	}
	_, err := io.Copy(p.out, io.MultiReader(parts...))
	return err
}

// exactOther writes anything but a regular file.
func (p *packer) exactOther(resolved string, header *tar.Header) error {
	var d details
	if header.Typeflag == tar.TypeDir {
		if dir, err := p.root.OpenFile(resolved, os.O_RDONLY|unix.O_DIRECTORY, 0); err == nil {
			d.Attributes = readAttributes(dir)
			_ = dir.Close()
		}
	}
	d.attach(header)
	return p.header(header)
}

func (d details) attach(header *tar.Header) {
	text, _ := json.Marshal(d)
	header.PAXRecords = map[string]string{detailsRecord: string(text)}
}

func dataExtents(f *os.File, size int64) (extents [][2]int64) {
	for at := int64(0); at < size; {
		start, err := f.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || start >= size {
			break
		}
		end, errEnd := f.Seek(start, unix.SEEK_HOLE)
		if err != nil || errEnd != nil || end <= start || len(extents) == maxExtents {
			start, end = at, size
		}
		at = min(end, size)
		extents = append(extents, [2]int64{start, at - start})
	}
	return extents
}

func readAttributes(f *os.File) map[string][]byte {
	fd := int(f.Fd())
	if size, _ := unix.Flistxattr(fd, nil); size <= 0 {
		return nil
	}
	attributes, buffer := map[string][]byte{}, make([]byte, 64<<10)
	size, _ := unix.Flistxattr(fd, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if size, err := unix.Fgetxattr(fd, name, buffer); err == nil {
			attributes[name] = append([]byte{}, buffer[:size]...)
		}
	}
	return attributes
}

// writeExtents fills a file from the content of an entry with holes.
func (d details) writeExtents(f *os.File, content io.Reader) error {
	for _, extent := range d.Extents {
		if _, err := io.CopyN(io.NewOffsetWriter(f, extent[0]), content, extent[1]); err != nil {
			return err
		}
	}
	return f.Truncate(d.Size)
}

// setAttributes comes after the owner, whose change clears capabilities.
func (d details) setAttributes(dir int, base string) {
	if len(d.Attributes) == 0 {
		return
	}
	fd, err := unix.Openat(dir, base, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer closeAll(fd)
	for name, value := range d.Attributes {
		_ = unix.Fsetxattr(fd, name, value, 0) // some, such as a security label, are the host's to set
	}
}
