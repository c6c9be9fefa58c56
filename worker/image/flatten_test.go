package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Pack makes a tar from "name=text", "name/", "name->target", "name=>hard link's target" and "name".
func Pack(t testing.TB, entries ...string) []byte {
	t.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, entry := range entries {
		name, text, _ := strings.Cut(entry, "=")
		h := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(text))}
		if from, to, ok := strings.Cut(entry, "->"); ok && text == "" {
			h = &tar.Header{Typeflag: tar.TypeSymlink, Name: from, Linkname: to}
		} else if to, ok := strings.CutPrefix(text, ">"); ok {
			h = &tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: to}
		} else if strings.HasSuffix(entry, "/") {
			h = &tar.Header{Typeflag: tar.TypeDir, Name: entry, Mode: 0o755}
		}
		Must(t, w.WriteHeader(h))
		_, err := io.WriteString(w, text[:h.Size])
		Must(t, err)
	}
	Must(t, w.Close())
	return b.Bytes()
}

// Unpack is the reverse of Pack, and checks what sandbox.Root promises.
func Unpack(t testing.TB, root []byte) (entries []string, headers map[string]*tar.Header) {
	t.Helper()
	headers = map[string]*tar.Header{".": {Typeflag: tar.TypeDir}}
	for r := tar.NewReader(bytes.NewReader(root)); ; {
		h, err := r.Next()
		if err == io.EOF {
			return entries, headers
		}
		Must(t, err)
		name := strings.TrimSuffix(h.Name, "/")
		if parent := headers[path.Dir(name)]; !filepath.IsLocal(name) || headers[name] != nil || parent == nil || parent.Typeflag != tar.TypeDir ||
			strings.Contains(name, ".wh.") || h.Typeflag == tar.TypeLink && (headers[h.Linkname] == nil || headers[h.Linkname].Typeflag != tar.TypeReg) {
			t.Fatalf("%q may not follow %q", h.Name, entries)
		}
		text, err := io.ReadAll(r)
		Must(t, err)
		headers[name] = h
		entries = append(entries, h.Name+map[byte]string{tar.TypeReg: "=" + string(text), tar.TypeSymlink: "->" + h.Linkname, tar.TypeLink: "=>" + h.Linkname}[h.Typeflag])
	}
}

func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func diffOf(t *testing.T, before, after *node) []byte {
	t.Helper()
	var b bytes.Buffer
	Must(t, writeDiff(t.Context(), &b, before, after))
	return b.Bytes()
}

func TestFlatten(t *testing.T) {
	for _, c := range []struct{ name, layers, want string }{
		{"missing parents", "./a/b/c=1", "a/ a/b/ a/b/c=1"},
		{"whiteout", "a/b=1 c=2 | .wh.a .wh.absent", "c=2"},
		{"opaque spares its own layer", "a/old=1 a/d/old=1 | a/d/new=2 a/.wh..wh..opq a/z=3", "a/ a/d/ a/d/new=2 a/z=3"},
		{"a parent that is a link", "usr/lib/x=1 lib->usr/lib | lib/y=2 lib/.wh.x", "lib->usr/lib usr/ usr/lib/ usr/lib/y=2"},
		{"a directory replaces a link", "d/x=1 l->d | l/ l/.wh..wh..opq l/y=2", "d/ d/x=1 l/ l/y=2"},
		{"a hard link outlives its target", "a=1 b=>a c=>a z=2 y=>z | .wh.a z=3", "b=1 c=>b y=2 z=3"},
		{"nothing escapes", "../../a=1 /b=2 up->../../.. up/c=3 abs->/etc abs/d=4 e=>../../a", "a=1 abs->/etc b=2 c=3 e=>a etc/ etc/d=4 up->../../.."},
		{"a loop", "a->b b->a a/x=1", "loop of links"},
		{"a hard link to the host", "a=>/etc/passwd", "no file of the image"},
	} {
		root, err := newDir(owner{}), error(nil)
		for layer := range strings.SplitSeq(c.layers, "|") {
			err = errors.Join(err, root.apply(bytes.NewReader(Pack(t, strings.Fields(layer)...))))
		}
		if err != nil {
			if !errors.As(err, new(*sandbox.BuildError)) || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s: %v", c.name, err)
			}
		} else if got, _ := Unpack(t, diffOf(t, nil, root)); strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestWhatGNUTarWritesSurvives(t *testing.T) {
	dir, long := t.TempDir(), strings.Repeat("n", 250)
	f, err := os.Create(filepath.Join(dir, "sparse"))
	Must(t, err)
	_, err = f.WriteAt([]byte("end"), 1<<20)
	Must(t, errors.Join(err, f.Close(), os.WriteFile(filepath.Join(dir, long), []byte("x"), 0o600), os.Link(f.Name(), filepath.Join(dir, "twin"))))
	for _, format := range []string{"gnu", "posix"} {
		layer, err := exec.Command("tar", "-cSC", dir, "--format="+format, "--owner=7", "--group=3000000", "--mode=4751", "sparse", long, "twin").Output()
		if err != nil {
			t.Skipf("needs GNU tar: %v", err)
		}
		root, err := readTree(bytes.NewReader(layer))
		Must(t, err)
		flat := diffOf(t, nil, root)
		got, headers := Unpack(t, flat)
		if h := headers[long]; !slices.Equal(got, []string{long + "=x", "sparse=" + string(make([]byte, 1<<20)) + "end", "twin=>sparse"}) || h.Mode != 0o4751 || h.Uid != 7 || h.Gid != 3000000 {
			t.Errorf("%s: got %.20q, %+v", format, got, h)
		}
		disk, err := os.Create(filepath.Join(t.TempDir(), "disk"))
		Must(t, err)
		Must(t, errors.Join(tar2ext4.ConvertTarToExt4(bytes.NewReader(flat), disk), disk.Close()))
	}
}

// model maps each path to "/", "->target" or "=text". Texts are unique, so equal ones are hard links.
type model map[string]string

func (m model) resolve(name string, depth int) (string, bool) {
	at := "/"
	for part := range strings.SplitSeq(name, "/") {
		at = path.Join(at, part)
		if target, ok := strings.CutPrefix(m[at], "->"); ok {
			if depth > 3 {
				return "", false
			} else if at, ok = m.resolve(target, depth+1); !ok || m[at] != "/" {
				return "", false
			}
		} else if strings.HasPrefix(m[at], "=") {
			return "", false
		}
	}
	return at, true
}

func (m model) remove(name string, spare map[string]bool) {
	maps.DeleteFunc(m, func(p, _ string) bool { return !spare[p] && strings.HasPrefix(p+"/", name+"/") })
}

// layer applies some random entries, and returns them.
func (m model) layer(r *rand.Rand) (entries []string) {
	pick := func() string {
		return path.Join("/", []string{"", "a", "b"}[r.IntN(3)], []string{"", "a", "b"}[r.IntN(3)], "abc"[r.IntN(3):][:1])
	}
	written := map[string]bool{}
	for range 8 {
		name, other := pick(), pick()
		dir, ok := m.resolve(path.Dir(name), 0)
		if !ok {
			continue
		}
		at := path.Join(dir, path.Base(name))
		var value, spelled string
		switch r.IntN(8) {
		case 0:
			m.remove(at, written)
			entries = append(entries, path.Join(path.Dir(name), ".wh."+path.Base(name)))
			continue
		case 1:
			for _, base := range []string{"a", "b", "c"} {
				m.remove(path.Join(dir, base), written)
			}
			entries = append(entries, path.Join(path.Dir(name), ".wh..wh..opq"))
			continue
		case 2, 3:
			value = "/"
		case 4:
			value = "->" + other
		case 5:
			if value, spelled = m[other], "=>"+other; !strings.HasPrefix(value, "=") {
				continue
			}
		default:
			value = fmt.Sprintf("=%016x", r.Uint64())
		}
		if value != "/" || m[at] != "/" {
			m.remove(at, nil)
		}
		for p := at; p != "/"; p = path.Dir(p) {
			m[p], written[p] = "/", true
		}
		if m[at] = value; spelled == "" {
			spelled = value
		}
		entries = append(entries, name+spelled)
	}
	return entries
}

func (m model) entries() (entries []string) {
	first := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(m)) {
		value := m[name]
		if first[value] != "" {
			value = "=>" + first[value]
		} else if value[0] == '=' {
			first[value] = name[1:]
		}
		entries = append(entries, name[1:]+value)
	}
	return entries
}

func TestFlatteningAndDiffsFollowTheModel(t *testing.T) {
	for seed := range uint64(200) {
		r, m, root := rand.New(rand.NewPCG(seed, 0)), model{}, newDir(owner{})
		var layers [][]string
		for range 4 {
			layers = append(layers, m.layer(r))
			before := root.clone()
			Must(t, root.apply(bytes.NewReader(Pack(t, layers[len(layers)-1]...))))
			flat := diffOf(t, nil, root)
			if got, _ := Unpack(t, flat); !slices.Equal(got, m.entries()) {
				t.Fatalf("seed %d: %q\n got %q\nwant %q", seed, layers, got, m.entries())
			}
			// As after a RUN, the new tree shares no node with the old.
			reread, err := readTree(bytes.NewReader(flat))
			Must(t, err)
			Must(t, before.apply(bytes.NewReader(diffOf(t, before, reread))))
			if !bytes.Equal(diffOf(t, nil, before), flat) {
				t.Fatalf("seed %d: the diff for the last of %q does not give the same root", seed, layers)
			}
		}
	}
}
