package datasets

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/rollfarm/rollfarm/tasks"
)

func (s *localStore) Image(local tasks.LocalImage) (tasks.Image, error) {
	image, ok := s.images[local]
	if ok {
		return image, nil
	}
	var err error
	switch {
	case local.Archive != "":
		image.Archive, err = s.putArchive(s.path(local.Archive))
	case local.Dir != "":
		image.Dir, err = s.putTree(tree{root: s.path(local.Dir), owners: true})
	default:
		image, err = s.putBuild(local)
	}
	if err != nil {
		return tasks.Image{}, explain(err)
	}
	s.images[local] = image
	return image, nil
}

// putArchive stores a plain tar, whether it is given one, a gzipped one or an unpacked one.
func (s *localStore) putArchive(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	if isDir(path) {
		if !exists(path+"/index.json") && !exists(path+"/manifest.json") {
			return "", fmt.Errorf("%s is a folder, but no OCI layout; for a root file system, write {dir: PATH}", path)
		}
		return s.putTree(tree{root: path})
	}
	unpacked, err := inflate(f)
	if err != nil {
		return "", err
	}
	if header, _ := unpacked.Peek(512); len(header) < 512 || !bytes.HasPrefix(header[257:], []byte("ustar")) {
		return "", fmt.Errorf("%s is not a tar file; name the output of `docker save` or an OCI archive, compressed with gzip or not at all", path)
	}
	digest, _, err := s.put(unpacked)
	return digest, err
}

func (s *localStore) putBuild(local tasks.LocalImage) (tasks.Image, error) {
	dockerfile := s.path(local.Dockerfile)
	if isDir(dockerfile) {
		dockerfile += "/Dockerfile"
	}
	_, text, err := readText(dockerfile)
	if err != nil {
		return tasks.Image{}, err
	}
	if !utf8.Valid(text) || len(bytes.TrimSpace(text)) == 0 {
		return tasks.Image{}, fmt.Errorf("%s is empty or not UTF-8; name a Dockerfile that is saved as UTF-8", dockerfile)
	}
	root, _ := filepath.Split(dockerfile)
	if local.Context != "" {
		root = s.path(local.Context)
	} else if root == "" {
		root = "."
	}
	ignored, err := readIgnoreFile(dockerfile+".dockerignore", root+"/.dockerignore")
	if err != nil {
		return tasks.Image{}, err
	}
	digest, err := s.putTree(tree{root: root, filter: contextFilter(ignored)})
	return tasks.Image{Dockerfile: strings.ReplaceAll(string(text), "\r\n", "\n"), Context: digest}, err
}

// readIgnoreFile reads the first of the paths that exists.
func readIgnoreFile(paths ...string) (*patternmatcher.PatternMatcher, error) {
	i := slices.IndexFunc(paths, exists)
	if i < 0 {
		return patternmatcher.New(nil)
	}
	_, text, err := readText(paths[i])
	if err != nil {
		return nil, err
	}
	patterns, err := ignorefile.ReadAll(bytes.NewReader(text))
	if err == nil {
		var matcher *patternmatcher.PatternMatcher
		if matcher, err = patternmatcher.New(patterns); err == nil {
			return matcher, nil
		}
	}
	return nil, fmt.Errorf("%s: %w; mend the pattern", paths[i], err)
}

func contextFilter(ignored *patternmatcher.PatternMatcher) func(treeEntry) (bool, error) {
	return func(e treeEntry) (bool, error) {
		if e.info.IsDir() && holdsResults(e.path) {
			return false, fs.SkipDir
		}
		matches, err := ignored.MatchesOrParentMatches(e.name)
		if err != nil {
			return false, fmt.Errorf(".dockerignore: %w; mend the pattern", err)
		}
		if matches && e.info.IsDir() && !mayExcept(ignored, e.name) {
			return false, fs.SkipDir
		}
		return !matches, nil
	}
}

// mayExcept reports whether a "!" pattern could bring back something below dir.
func mayExcept(ignored *patternmatcher.PatternMatcher, dir string) bool {
	return slices.ContainsFunc(ignored.Patterns(), func(p *patternmatcher.Pattern) bool {
		literal, wild := p.String(), false
		if i := strings.IndexAny(literal, `*?[\`); i >= 0 {
			literal, wild = literal[:i], true
		}
		return p.Exclusion() && (strings.HasPrefix(literal, dir+"/") || wild && strings.HasPrefix(dir+"/", literal))
	})
}

func (s *localStore) putTree(t tree) (string, error) {
	if info, err := os.Stat(t.root); err != nil {
		return "", err
	} else if !info.IsDir() {
		return "", fmt.Errorf("%s is not a folder; name one, or write {archive: PATH} for a saved image", t.root)
	}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = w.CloseWithError(t.writeTar(w))
	}()
	digest, _, err := s.put(r)
	err = errors.Join(err, r.Close())
	<-done
	return digest, err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
