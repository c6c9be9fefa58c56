package scoring

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestPackageRecordsCostBoundedMemory(t *testing.T) {
	var record strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&record, "/absent/%d\n%d  bin/tool\n", i, i)
	}
	files := layer.Site{}.Files(tasks.File{Path: "/bin/tool"}, tasks.File{Path: "/var/lib/dpkg/info/a.list", Text: record.String()})
	changes, err := layer.Spool(t.TempDir(), []string{"/"}, 1<<20, func(w io.Writer) error { return layer.Write(t.Context(), w, files) })
	if err != nil {
		t.Fatal(err)
	}
	defer changes.Close()
	if found := newInstalls(changes); len(found) != 1 || len(found["/bin/tool"]) > 8 {
		t.Errorf("kept %d paths, and %d digests of one", len(found), len(found["/bin/tool"]))
	}
}

// swollen is a sandbox in which every path is a large file. It counts what the host accepts of it.
type swollen struct {
	Sandbox
	sent int
}

func (s *swollen) Get(_ context.Context, paths []string, _ int64, to io.Writer) error {
	const size = 8 << 20
	w, block := tar.NewWriter(to), make([]byte, 4096)
	err := w.WriteHeader(&tar.Header{Name: paths[0][1:], Size: size})
	for ; err == nil && s.sent < size; s.sent += len(block) {
		_, err = w.Write(block)
	}
	return err
}

func TestASwollenFileIsTamperedWithoutBeingRead(t *testing.T) {
	box := &swollen{}
	b := &bench{layout: &layout{}, box: box, watched: []watch{{"/w/test.sh", &tasks.File{Text: "false"}}}}
	if found, err := b.tampered(t.Context()); err != nil || len(found) != 1 || box.sent > 1<<20 {
		t.Errorf("found %q after %d bytes, with error %v", found, box.sent, err)
	}
}
