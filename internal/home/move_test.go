package home

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// otherFileSystem returns a folder that nothing in t.TempDir can be renamed into.
func otherFileSystem(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "rollfarm-test")
	if err != nil {
		t.Skip("needs /dev/shm")
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	if !errors.Is(os.Rename(t.TempDir(), dir+"/probe"), syscall.EXDEV) {
		t.Skip("needs /dev/shm on a file system of its own")
	}
	return dir
}

// newMove makes a folder to move, within a file system or across two.
func newMove(t *testing.T, across bool) Move {
	m := Move{From: t.TempDir() + "/server", To: t.TempDir() + "/server", Begin: func() error { return nil }}
	if across {
		m.To = otherFileSystem(t) + "/server"
	}
	check(t, os.Mkdir(m.From, 0o700), os.MkdirAll(m.From+"/results/empty", 0o755),
		os.WriteFile(m.From+"/results/part", []byte("rows"), 0o644), os.WriteFile(m.From+"/token", []byte("secret"), 0o600),
		os.Chtimes(m.From+"/results/part", time.Time{}, time.Unix(1e9, 0)), os.Symlink("results/part", m.From+"/latest"))
	return m
}

// contents describes all that is in a folder.
func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		data, _ := os.ReadFile(filepath.Join(dir, name))
		if found[name] = fmt.Sprint(info.Mode(), string(data)); info.Mode().IsRegular() {
			found[name] += info.ModTime().String()
		}
		return err
	}))
	return found
}

func wantContents(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	if got := contents(t, dir); !maps.Equal(got, want) {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func wantMoved(t *testing.T, m Move, want map[string]string) {
	t.Helper()
	for _, dir := range []string{m.To, m.From} {
		wantContents(t, dir, want)
		if beside, _ := filepath.Glob(dir + "?*"); len(beside) > 0 {
			t.Errorf("%q are left", beside)
		}
	}
	check(t, os.RemoveAll(filepath.Dir(m.From)), m.Run())
	wantContents(t, m.To, want)
}

// afterEachCrash calls test with a move that was cut short, once for each step and each kind of move.
func afterEachCrash(t *testing.T, test func(t *testing.T, m Move, before map[string]string)) {
	for _, across := range []bool{false, true} {
		for done := range len(newMove(t, false).steps()) + 1 {
			t.Run(fmt.Sprintf("across=%v,steps=%d", across, done), func(t *testing.T) {
				m := newMove(t, across)
				before := contents(t, m.From)
				for _, step := range m.steps()[:done] {
					check(t, step())
				}
				test(t, m, before)
			})
		}
	}
}

func TestAMoveCarriesOnAfterACrash(t *testing.T) {
	afterEachCrash(t, func(t *testing.T, m Move, before map[string]string) {
		check(t, m.Run())
		wantMoved(t, m, before)
	})
}

func TestWhatTheOldReleaseWritesAfterACrashIsKept(t *testing.T) {
	afterEachCrash(t, func(t *testing.T, m Move, before map[string]string) {
		foundItsState := exists(m.From)
		check(t, os.MkdirAll(m.From, 0o700), os.WriteFile(m.From+"/token", []byte("revoked"), 0o600))
		written := contents(t, m.From)
		check(t, m.Run())
		if m.LeftBehind() == foundItsState {
			t.Errorf("LeftBehind is %v", m.LeftBehind())
		}
		if foundItsState {
			wantMoved(t, m, written)
		} else {
			wantContents(t, m.To, before)
			wantContents(t, m.From, written)
		}
	})
}

func TestAPartialCopyIsNeverTakenForTheFolder(t *testing.T) {
	m := newMove(t, true)
	before := contents(t, m.From)
	check(t, os.Mkdir(m.partialCopy(), 0o700), os.WriteFile(m.partialCopy()+"/token", []byte("sec"), 0o600), m.Run())
	wantMoved(t, m, before)
}

func TestAMoveThatFailsChangesNothing(t *testing.T) {
	inUse, uncopiable := newMove(t, false), newMove(t, true)
	inUse.Begin = func() error { return errors.New("in use") }
	check(t, syscall.Mknod(uncopiable.From+"/socket", syscall.S_IFSOCK|0o600, 0))
	for _, m := range []Move{inUse, uncopiable} {
		before := contents(t, m.From)
		if m.Run() == nil {
			t.Error("it did not fail")
		}
		wantContents(t, m.From, before)
		if made, _ := filepath.Glob(m.To + "*"); len(made) > 0 {
			t.Errorf("%q are left", made)
		}
	}
}

func TestAnEmptyFolderIsNoObstacle(t *testing.T) {
	m := newMove(t, false)
	before := contents(t, m.From)
	check(t, os.Mkdir(m.To, 0o755), m.Run())
	wantMoved(t, m, before)
}

func TestAFolderThatItsUserLinkedElsewhereStaysThere(t *testing.T) {
	m, elsewhere := newMove(t, false), t.TempDir()+"/disk"
	before := contents(t, m.From)
	check(t, os.Rename(m.From, elsewhere), os.Symlink(elsewhere, m.From), m.Run())
	wantMoved(t, m, before)
	wantContents(t, elsewhere, before)
}

func TestServerStateIsOutsideTheCache(t *testing.T) {
	t.Setenv("HOME", "/ann")
	for _, c := range []struct{ home, states, want string }{
		{"", "", "/ann/.local/state/rollfarm/server"},
		{"", "relative", "/ann/.local/state/rollfarm/server"},
		{"", "/states", "/states/rollfarm/server"},
		{"/named", "/states", "/named/server"},
	} {
		t.Setenv("ROLLFARM_HOME", c.home)
		t.Setenv("XDG_STATE_HOME", c.states)
		if got, _, err := Dir("/named").ServerState(); got != c.want || err != nil {
			t.Errorf("%+v gave %s, %v", c, got, err)
		}
	}
}
