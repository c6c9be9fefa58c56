package layer

import (
	"archive/tar"
	"io"
	"path"
	"strings"
)

const (
	elidedRecord = "ROLLFARM.elided"
	maxSurveyed  = 16 << 20
)

// Survey is Spool for changes that stay where they are, and so may be of any size
// up to limit. It keeps about budget bytes of content, and as much again of
// package records; other files are Elided.
func Survey(dir string, budget, limit int64, fetch func(io.Writer) error) (*Changes, error) {
	return Spool(dir, []string{"/"}, 2*budget+(maxEntries+1)*2048, func(spool io.Writer) error {
		return stream(limit, fetch, func(r io.Reader) error { return elide(spool, r, budget) })
	})
}

func elide(to io.Writer, from io.Reader, budget int64) error {
	r, w := tar.NewReader(from), tar.NewWriter(to)
	left := map[bool]int64{false: budget, true: budget}
	for {
		h, err := r.Next()
		if err == io.EOF {
			return w.Close()
		} else if err != nil {
			return malformed(err)
		}
		h.Format, h.PAXRecords = tar.FormatPAX, nil
		if record := isRecord(h.Name); h.Typeflag == tar.TypeLink && !indexed(h.Linkname) {
			// It stays in the sandbox, so it must not go unseen along with its first name.
			h.Typeflag, h.Linkname, h.Size, h.PAXRecords = tar.TypeReg, "", 0, map[string]string{elidedRecord: "1"}
		} else if h.Typeflag != tar.TypeReg {
			h.Size = 0
		} else if h.Size > min(left[record], maxSurveyed) {
			h.Size, h.PAXRecords = 0, map[string]string{elidedRecord: "1"}
		} else {
			left[record] -= h.Size
		}
		if err = w.WriteHeader(h); err == nil {
			_, err = io.CopyN(w, r, h.Size)
		}
		if err != nil {
			return malformed(err)
		}
	}
}

// indexed reports whether a file of this name becomes an Entry.
func indexed(name string) bool {
	abs, ok := clean(name)
	return ok && !strings.HasPrefix(path.Base(abs), whiteoutPrefix)
}

// isRecord reports whether a package manager keeps its books in a file.
func isRecord(name string) bool {
	return strings.HasSuffix(path.Dir(name), "-info") || strings.Contains(name, "var/lib/dpkg/info/") || path.Ext(name) == ".pth"
}

// Complete reports whether no file is Elided, so that Part loses nothing.
func (c *Changes) Complete() bool {
	for _, e := range c.entries {
		if e.Elided {
			return false
		}
	}
	return true
}
