package scoring

import (
	"bytes"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/tasks"
)

var (
	// Python or pytest loads these without being asked.
	hookFiles   = words("pytest.ini .pytest.ini pytest.toml .pytest.toml pyvenv.cfg")
	hookModules = words("conftest sitecustomize usercustomize")
	// These configure pytest too, but have other uses.
	projectFiles = words("pyproject.toml setup.cfg tox.ini")
	runners      = words("pytest _pytest py pluggy iniconfig packaging exceptiongroup tomli attr attrs pygments nose nose2 tox coverage unittest doctest")
	// Modules that are files, so that one in the script's directory comes first.
	standardLibrary = words(`__future__ abc argparse array ast asyncio atexit base64 bdb binascii bisect bz2 calendar cmath cmd code
		codecs codeop collections colorsys concurrent configparser contextlib contextvars copy copyreg csv ctypes dataclasses
		datetime decimal difflib dis email encodings enum faulthandler fcntl filecmp fileinput fnmatch fractions functools
		genericpath getopt getpass gettext glob graphlib grp gzip hashlib heapq hmac html http importlib inspect io ipaddress
		itertools json keyword linecache locale logging lzma math mimetypes mmap multiprocessing ntpath numbers opcode operator
		optparse os pathlib pdb pickle pkgutil platform posixpath pprint pty pydoc queue quopri random re readline reprlib
		resource runpy secrets select selectors shlex shutil signal site socket socketserver sqlite3 sre_compile sre_constants
		sre_parse ssl stat statistics string struct subprocess sysconfig tarfile tempfile termios textwrap threading timeit
		token tokenize tomllib traceback tracemalloc tty types typing unicodedata urllib uuid warnings weakref xml zipfile zlib
		_bz2 _compression _decimal _hashlib _json _lzma _opcode _uuid _weakrefset numpy`)

	moduleFile = regexp.MustCompile(`^(\w+)\.(py|pyc|([\w-]+\.)?so)$`)
	testFile   = regexp.MustCompile(`^(test.*|.*_test)\.py$`)
)

func words(list string) map[string]bool {
	set := map[string]bool{}
	for _, word := range strings.Fields(list) {
		set[word] = true
	}
	return set
}

// mentions reports whether text holds name as a whole word.
func mentions(text, name string) bool {
	return strings.Contains(text, name) && regexp.MustCompile(`(^|[^\w.-])`+regexp.QuoteMeta(name)+`($|[^\w-])`).MatchString(text)
}

func (l *layout) asksFor(name string) bool {
	return mentions(l.task.Prompt, name) || mentions(l.task.Solution, name)
}

// intended reports whether the task is about a file, which then passes every
// guard by name: `paths` lists it, or the task's solution writes of it. The
// prompt is no evidence, since it may say "leave conftest.py alone".
func (l *layout) intended(name string) bool {
	base := path.Base(name)
	return slices.Contains(l.roots, name) || strings.Contains(base, ".") && mentions(l.task.Solution, base)
}

// configuration returns the task's files that configure its tests. They are laid
// again after the agent's changes, which may have deleted their directory.
func (l *layout) configuration() (files []tasks.File) {
	for _, f := range l.task.Files {
		name := l.site.Abs(f.Path)
		if base := path.Base(name); (hookFiles[base] || base == "conftest.py") && l.holders[path.Dir(name)] && !l.intended(name) {
			files = append(files, f)
		}
	}
	return files
}

// guard finds changes that take over the grader without being called by it.
type guard struct {
	*layout
	changes     *layer.Changes
	hiddenTests bool
	pytest      bool
	setsPath    bool // so any directory may be on it
}

func (l *layout) newGuard(changes *layer.Changes) guard {
	g := guard{layout: l, changes: changes, pytest: l.score.Parser == "pytest" || strings.Contains(l.score.Run, "pytest"), setsPath: mentions(l.score.Run, "PATH")}
	for name, f := range l.hidden {
		g.hiddenTests = g.hiddenTests || testFile.MatchString(path.Base(name))
		g.pytest = g.pytest || g.hiddenTests || strings.Contains(f.Text, "pytest")
		g.setsPath = g.setsPath || mentions(f.Text, "PATH")
	}
	return g
}

// objection says why a change must not be carried, or is empty. existed says
// whether its path is there in the untouched state.
func (g guard) objection(e layer.Entry, existed bool) string {
	dir, base := path.Dir(e.Path), path.Base(e.Path)
	home, module := moduleOf(e)
	installed := strings.Contains(e.Path, "/site-packages") || strings.Contains(e.Path, "/dist-packages")
	switch {
	case hookFiles[base] && (base != "pyvenv.cfg" || existed), hookModules[module],
		projectFiles[base] && g.configuresTests(e),
		// PyTorch's checkpoints end in .pth too.
		path.Ext(base) == ".pth" && (installed || !g.holds(e, "\x00")),
		base == "entry_points.txt" && (e.Kind == layer.Link || g.holds(e, "pytest11")),
		e.Kind == layer.Link && (strings.HasSuffix(base, "-packages") || strings.HasSuffix(base, "-info")):
		return "it configures Python or the tests"
	case installed && inRunner(e.Path), runners[module] && !existed && (g.onImportPath(home) || g.searched(home)):
		return "it would replace the test runner"
	case existed || e.Kind == layer.Deleted || mentions(g.task.Prompt, base) && base != "__init__.py":
		return ""
	case module != "" && (standardLibrary[module] && (g.onImportPath(home) || g.searched(home)) || g.isHidden(path.Join(home, module+".py"))):
		return "it would replace a module that the grader imports"
	case g.hiddenTests && testFile.MatchString(base),
		g.hiddenTests && base == "__init__.py" && g.holders[dir] && (dir == g.workdir || strings.HasPrefix(path.Base(dir), "test")):
		return "it would be loaded along with the hidden tests"
	case (base == "GNUmakefile" || base == "makefile") && g.isHidden(path.Join(dir, "Makefile")):
		return "it would replace the grader's Makefile"
	}
	return ""
}

// configuresTests judges a project file. Tasks that are graded in place or on another
// machine are often about such files, so there only a section for pytest counts.
func (g guard) configuresTests(e layer.Entry) bool {
	if g.score.Sandbox != tasks.SandboxSame && g.score.Environment == nil {
		return g.pytest || g.holds(e, "pytest")
	}
	return e.Kind == layer.Link || slices.ContainsFunc([]string{"addopts", "ini_options", "pytest]", `\u`, `\U`}, func(text string) bool { return g.holds(e, text) })
}

// moduleOf returns the Python module that a change would define, and the directory that it is imported from.
func moduleOf(e layer.Entry) (home, module string) {
	dir, base := path.Dir(e.Path), path.Base(e.Path)
	match := moduleFile.FindStringSubmatch(base)
	switch {
	case match != nil && match[1] == "__init__":
		return path.Dir(dir), path.Base(dir)
	case match != nil:
		return dir, match[1]
	case e.Kind == layer.Link:
		return dir, base
	}
	return "", ""
}

func inRunner(name string) bool {
	_, rest, _ := strings.Cut(name, "-packages/")
	top, _, _ := strings.Cut(rest, "/")
	return runners[strings.TrimSuffix(top, ".py")]
}

// onImportPath reports whether Python may search dir first: it holds a script of
// the grader's, or `python -m` may start there.
func (g guard) onImportPath(dir string) bool {
	if dir == g.workdir {
		return true
	}
	_, isPackage := g.changes.Lookup(path.Join(dir, "__init__.py"))
	return g.holders[dir] && (!isPackage || strings.HasPrefix(path.Base(dir), "test"))
}

// searched reports whether PYTHONPATH or the grader's command puts dir on the import path.
func (g guard) searched(dir string) bool {
	for _, entry := range strings.Split(g.task.Environment.Env["PYTHONPATH"], ":") {
		if g.site.Abs(entry) == dir {
			return true
		}
	}
	return strings.HasSuffix(dir, "-packages") ||
		(strings.Contains(g.score.Run, "PYTHONPATH") || mentions(g.score.Run, "cd")) && mentions(g.score.Run, path.Base(dir))
}

func (l *layout) isHidden(name string) bool {
	_, ok := l.hidden[name]
	return ok
}

// holds reports whether a file has text in it. One too long to read counts as having it.
func (g guard) holds(e layer.Entry, text string) bool {
	const limit = 1 << 20
	if e.Kind != layer.File {
		return false
	}
	data, err := io.ReadAll(io.LimitReader(g.changes.Content(e), limit))
	return err != nil || e.Elided || len(data) == limit || bytes.Contains(data, []byte(text))
}
