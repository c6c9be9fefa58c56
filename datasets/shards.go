package datasets

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	shardExtensions = []string{".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
	// notShard matches what tools keep beside their data.
	notShard  = regexp.MustCompile(`^([._~]|dataset_(infos?|dict)\.json$|state\.json$)`)
	splitName = regexp.MustCompile(`\b(train|test|validation|valid|dev|prompt)\b`)
	digitRun  = regexp.MustCompile(`\d+`)
	globQuote = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)
)

// findShards returns the files that name stands for: itself, a folder's, or a pattern's. A relative name starts at base.
func findShards(base, name string) (paths []string, err error) {
	if filepath.IsAbs(name) {
		base = ""
	}
	switch path := base + name; {
	case isDir(path):
		if paths, err = shardsIn(path); len(paths) == 0 && err == nil && isDir(path+"/data") {
			paths, err = shardsIn(path + "/data")
		}
		if len(paths) == 0 && err == nil {
			err = fmt.Errorf("%s is a directory with no tasks' folders and no %s files; name the file or folder that has the rows",
				path, strings.Join(shardExtensions, ", "))
		}
	case exists(path) || !strings.ContainsAny(name, "*?["):
		return []string{path}, nil
	default:
		paths, err = filepath.Glob(globQuote.Replace(base) + name)
		paths = slices.DeleteFunc(paths, func(p string) bool { return isDir(p) || notShard.MatchString(filepath.Base(p)) })
		if len(paths) == 0 {
			err = fmt.Errorf("no file matches %s; check the pattern (those in a job file start at its folder)", path)
		}
	}
	// Rows without ids are numbered, so part-2 must come before part-10.
	padded := func(path string) string {
		return digitRun.ReplaceAllStringFunc(path, func(digits string) string { return fmt.Sprintf("%020s", digits) })
	}
	slices.SortStableFunc(paths, func(a, b string) int { return strings.Compare(padded(a), padded(b)) })
	return paths, err
}

func shardsIn(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		path := strings.TrimRight(dir, "/") + "/" + e.Name()
		if !slices.Contains(shardExtensions, extensionOf(path)) || notShard.MatchString(e.Name()) || isDir(path) {
			continue
		}
		if len(paths) > 0 && extensionOf(paths[0]) != extensionOf(path) {
			return nil, fmt.Errorf("%s and %s may be the same rows twice; name one, or a pattern such as *%s", paths[0], e.Name(), extensionOf(path))
		}
		paths = append(paths, path)
	}
	return paths, err
}

// splitsOf returns the splits that the files are named for.
func splitsOf(paths []string) (splits []string) {
	for _, path := range paths {
		if split := splitName.FindString(filepath.Base(path)); split != "" && !slices.Contains(splits, split) {
			splits = append(splits, split)
		}
	}
	return splits
}
