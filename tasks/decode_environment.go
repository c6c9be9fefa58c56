package tasks

import (
	"path"
	"strings"
)

var environmentFields = map[string]field[Environment]{
	"image":     replacing(image, func(e *Environment) *Image { return &e.Image }),
	"setup":     replacing(listOf(argument), func(e *Environment) *[]string { return &e.Setup }),
	"preload":   replacing(listOf(moduleName), func(e *Environment) *[]string { return &e.Preload }),
	"workdir":   replacing(workdir, func(e *Environment) *string { return &e.Workdir }),
	"user":      replacing(userName, func(e *Environment) *string { return &e.User }),
	"env":       merging(variables, func(e *Environment) *map[string]string { return &e.Env }, mergeVariables),
	"isolation": replacing(isolation, func(e *Environment) *Isolation { return &e.Isolation }),
	"network":   replacing(network, func(e *Environment) *Network { return &e.Network }),
	"limits": {adds: true, read: func(v value) func(*Environment) {
		limits := readLayer(v, limitFields)
		return func(e *Environment) { e.Limits = limits.over(e.Limits) }
	}, take: func(draft *Environment) func(*Environment) {
		if draft.Limits == (Limits{}) {
			return nil
		}
		limits := takeLayer(&draft.Limits, limitFields, Position{})
		return func(e *Environment) { e.Limits = limits.over(e.Limits) }
	}},
}

var limitFields = map[string]field[Limits]{
	"cpus":      replacing(cpus, func(l *Limits) *float64 { return &l.CPUs }),
	"memory":    replacing(size(4<<20, ""), func(l *Limits) *int64 { return &l.Memory }),
	"disk":      replacing(size(1<<20, ""), func(l *Limits) *int64 { return &l.Disk }),
	"disk_rate": replacing(size(4<<10, "/s"), func(l *Limits) *int64 { return &l.DiskRate }),
	"processes": replacing(integer(1, 1<<22), func(l *Limits) *int64 { return &l.Processes }),
	"output":    replacing(size(1, ""), func(l *Limits) *int64 { return &l.Output }),
	"changes":   replacing(size(1, ""), func(l *Limits) *int64 { return &l.Changes }),
}

const pythonName = `[\pL_][\pL\pN_]*`

var (
	moduleName  = matching(pythonName+`(\.`+pythonName+`)*`, "the name of a Python module", "numpy or os.path")
	userName    = matching(`\w[\w.$-]*(:\w[\w.$-]*)?`, "a user", "root, 1000 or app:staff")
	suiteName   = matching(`[a-z][a-z0-9-]*`, "a Debian suite", "bookworm")
	packageName = matching(`[a-z0-9][a-z0-9+.-]+([:=/][\w.+:~-]+)*`, "one Debian package", "[gcc, make]")
	imageRef    = matching(`(([\w-]+(\.[\w-]+)*|\[[0-9a-f:]+\])(:\d+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?`,
		"an image reference", "python:3.12-slim, or {dockerfile: PATH}, {archive: PATH} or {dir: PATH} for a local image")
)

func environment(v value) layer[Environment] { return readLayer(v, environmentFields) }

func isolation(v value) Isolation {
	return Isolation(v.oneOf([]string{string(IsolationNamespace), string(IsolationGVisor), string(IsolationMicroVM)}))
}

func workdir(v value) string {
	dir := argument(v)
	if dir != "" && !path.IsAbs(dir) {
		v.fail("%s is not an absolute path; write it like /workspace", v.found())
	}
	return path.Clean(dir)
}

func image(v value) Image {
	if !v.isMapping() {
		return Image{Ref: imageRef(v)}
	}
	var img Image
	var local LocalImage
	faults := v.d.faults
	set := v.object(keys{
		"ref":        into(&img.Ref, imageRef),
		"debian":     into(&img.Debian, suiteName),
		"packages":   into(&img.Packages, listOf(packageName)),
		"archive":    into(&local.Archive, argument),
		"dir":        into(&local.Dir, argument),
		"dockerfile": into(&local.Dockerfile, argument),
		"context":    into(&local.Context, argument),
		"args":       into(&img.Args, variables),
		"target":     into(&img.Target, argument),
	})
	var sources []string
	for _, key := range []string{"ref", "debian", "archive", "dir", "dockerfile"} {
		if _, ok := set[key]; ok {
			sources = append(sources, key)
		}
	}
	if len(sources) > 1 {
		v.fail("it names several sources (%s); keep one", strings.Join(sources, ", "))
	}
	if key, ok := set["packages"]; ok && len(sources) > 0 && img.Debian == "" {
		key.fail("only a Debian image takes packages; install them under setup instead")
	}
	for _, name := range []string{"context", "args", "target"} {
		if key, ok := set[name]; ok && local.Dockerfile == "" {
			key.fail("it belongs to a Dockerfile; add dockerfile or remove it")
		}
	}
	if v.d.faults > faults || local == (LocalImage{}) {
		return img
	}
	stored, err := v.d.store.Image(local)
	if err != nil {
		set[sources[0]].fail("%v", err)
	}
	stored.Args, stored.Target = img.Args, img.Target
	return stored
}

// resolveEnvironment merges a task's layer between the job's and the overrides.
func (j *Job) resolveEnvironment(d *decoder, defaults, own layer[Environment]) Environment {
	job := j.environment.over(defaults.over(Environment{Isolation: IsolationNamespace, Limits: DefaultLimits()}))
	task := own.over(job)
	final := j.overrides.environment.over(task)
	if s := j.overrides.environment.find("isolation"); s != nil {
		if !final.Isolation.Satisfies(task.Isolation) {
			j.warn(s.at, "this lowers isolation from %s to %s", task.Isolation, final.Isolation)
		}
	} else if !task.Isolation.Satisfies(job.Isolation) {
		d.fail(own.find("isolation").at, "%s is weaker than the job's %s, and a task may only raise it; remove it or lower the job's",
			task.Isolation, job.Isolation)
	}
	if s := own.find("network"); s != nil && j.overrides.environment.find("network") == nil {
		checkNarrower(d, s.at, task.Network, job.Network, "environment.network.allow")
	}
	return final
}
