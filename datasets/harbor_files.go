package datasets

import (
	"bytes"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

// has reports whether the task has a file or folder. One that a link leads out
// of the task is refused, or a task could have the host's files stored.
func (h *harborReader) has(name string) bool {
	target, err := filepath.EvalSymlinks(h.path + "/" + name)
	if err != nil {
		return false
	}
	root, _ := filepath.EvalSymlinks(h.path)
	root, _ = filepath.Abs(root)
	target, _ = filepath.Abs(target)
	if relative, err := filepath.Rel(root, target); err != nil || !filepath.IsLocal(relative) {
		h.failAt(name, "a link leads out of the task's folder; put a copy in its place")
		return false
	}
	return true
}

// files stores the task's folders that exist, each over the last, to be laid at target.
func (h *harborReader) files(target string, visible bool, folders ...string) (all []tasks.File) {
	position := map[string]int{}
	for _, folder := range folders {
		if !h.has(folder) {
			continue
		}
		files, err := h.store.Files(h.name+"/"+folder, visible)
		if err != nil {
			h.failAt(folder, "%v", err)
		}
		for _, f := range files {
			if f.Path == "." {
				continue
			}
			if path.Base(f.Path) == ".harborignore" {
				h.warnOfIgnoreFile()
				continue
			}
			if (f.Path == "test.sh" || f.Path == "solve.sh") && f.Link == "" {
				f.Mode = 0o755
			}
			f.Path = path.Join(target, f.Path)
			if i, ok := position[f.Path]; ok {
				all[i] = f
			} else {
				position[f.Path], all = len(all), append(all, f)
			}
		}
	}
	return all
}

func (h *harborReader) warnOfIgnoreFile() {
	h.warn("%s: .harborignore is not applied, so all of tests/ and solution/ is laid", h.path)
}

// command runs the last of the scripts that exists, once it lies at target. Harbor starts it from bash.
func (h *harborReader) command(target string, scripts ...string) string {
	for _, script := range slices.Backward(scripts) {
		if !h.has(script) {
			continue
		}
		text, _, err := readText(h.path + "/" + script)
		if err != nil {
			h.failAt(script, "%v", explain(err))
		}
		if line, _, _ := bytes.Cut(text, []byte("\n")); bytes.HasSuffix(line, []byte("\r")) {
			h.failAt(script, "it has Windows line ends, which a shell cannot run; save it with LF")
		}
		if bytes.HasPrefix(text, []byte("#!")) {
			return target
		}
		return "bash " + target
	}
	return ""
}

var canaryLine = regexp.MustCompile(`(?i)^(<!--.*canary.*-->|#.*canary.*)$`)

// instruction leaves out the lines that mark a benchmark for filters of training data, as Harbor does.
func (h *harborReader) instruction(name string) string {
	if !h.has(name) {
		h.failAt(name, "it is missing; write the prompt there")
		return ""
	}
	_, text, err := readText(h.path + "/" + name)
	if err != nil {
		h.failAt(name, "%v", explain(err))
	} else if !utf8.Valid(text) {
		h.failAt(name, "it is not UTF-8; save it as that")
	}
	lines := strings.Split(strings.ReplaceAll(string(text), "\r\n", "\n"), "\n")
	for len(lines) > 0 && canaryLine.MatchString(strings.TrimSpace(lines[0])) {
		lines = lines[1:]
	}
	for len(lines) > 0 && strings.TrimSpace(lines[0]) == "" {
		lines = lines[1:]
	}
	return strings.Join(lines, "\n")
}

var entrypointLine = regexp.MustCompile(`(?im)^\s*ENTRYPOINT\s+(\[\s*"|[^\[\s])`)

// image is ref or, without one, the Dockerfile in folder. ok is false if there is neither.
func (h *harborReader) image(ref, folder string) (image tasks.Image, ok bool) {
	if compose := folder + "/docker-compose.yaml"; h.has(compose) {
		h.failAt(compose, "Docker Compose is not supported, since a task has one sandbox; start the services in it, or leave the task out")
		return image, true
	}
	if ref != "" || !h.has(folder+"/Dockerfile") {
		return tasks.Image{Ref: ref}, ref != ""
	}
	image, err := h.store.Image(tasks.LocalImage{Dockerfile: h.name + "/" + folder + "/Dockerfile"})
	if err != nil {
		h.failAt(folder+"/Dockerfile", "%v", err)
	}
	if entrypointLine.MatchString(image.Dockerfile) {
		h.warn("%s/%s/Dockerfile: ENTRYPOINT is not run, so a service that it starts will be missing", h.path, folder)
	}
	return image, true
}
