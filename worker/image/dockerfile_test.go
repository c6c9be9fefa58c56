package image_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestCopyAndAdd(t *testing.T) {
	b := newBench(t)
	var zipped bytes.Buffer
	z := gzip.NewWriter(&zipped)
	_, err := z.Write(pack(t, "pkg/x=packed"))
	must(t, errors.Join(err, z.Close()))
	got := b.expect(tasks.Image{
		Context: b.put(pack(t, "a.txt=a", "b.txt=b", "link->a.txt", "src/deep/c=c", "src/l->/nowhere", "passwd=me:x:7:8:::", "p.tgz="+zipped.String())),
		Args:    map[string]string{"WHO": "job"}, Target: "Final",
		Dockerfile: `ARG BASE=scratch WHO=default
FROM $BASE AS files
ARG WHO TARGETARCH
COPY <<EOF <<'RAW' /notes/
"$WHO" on $TARGETARCH
EOF
$WHO
RAW
FROM scratch AS final
ENV DIR=/app PATH=/opt:$PATH
LABEL a=b
EXPOSE 80
CMD ["x"]
WORKDIR $DIR
COPY passwd /etc/
COPY --chown=me --chmod=4750 *.txt absent* text/
COPY ../link followed
COPY src .
ADD p.tgz unpacked
COPY --from=files /notes /n
USER me
FROM not/built/at:all!`,
	}, "app/ app/deep/ app/deep/c=c app/followed=a app/l->/nowhere app/text/ app/text/a.txt=a app/text/b.txt=b "+
		"app/unpacked/ app/unpacked/pkg/ app/unpacked/pkg/x=packed etc/ etc/passwd=me:x:7:8::: n/ n/EOF=\"job\" on amd64\n n/RAW=$WHO\n")
	if h := got.headers["app/text/a.txt"]; h.Uid != 7 || h.Gid != 8 || h.Mode != 0o4750 || h.ModTime.Year() < 1980 || got.headers["app/text"].Uid != 7 {
		t.Errorf("got %+v", h)
	}
	if got.User != "me" || got.Workdir != "/app" || !strings.HasPrefix(got.Env["PATH"], "/opt:/usr/") || len(got.Env) != 2 {
		t.Errorf("got %+v", got.Config)
	}
}

func TestAddLeavesDirectoriesThatItsTarOnlyImplies(t *testing.T) {
	b := newBench(t)
	got := b.expect(tasks.Image{
		Context:    b.put(pack(t, "open/tmp/", "p.tar="+string(pack(t, "tmp/x=1")))),
		Dockerfile: "FROM scratch\nCOPY --chmod=1777 open /\nADD p.tar /",
	}, "tmp/ tmp/x=1")
	if mode := got.headers["tmp"].Mode; mode != 0o1777 {
		t.Errorf("/tmp has mode %o, want 1777", mode)
	}
}

func TestTheLaterOfArgAndEnvWins(t *testing.T) {
	got := newBench(t).expect(tasks.Image{Args: map[string]string{"JOB": "job"}, Dockerfile: `ARG GLOBAL=global
FROM scratch AS base
ARG EARLY=arg
ENV EARLY=env DEFAULT=env JOB=env GLOBAL=env BARE=env
ARG DEFAULT=arg-$DEFAULT JOB GLOBAL BARE OWN=arg
ENV HERE="$EARLY $DEFAULT $JOB $GLOBAL $BARE"
FROM base
ENV NEXT="$DEFAULT $OWN"
ARG JOB
ENV AGAIN=$JOB`}, "")
	for name, want := range map[string]string{"HERE": "env arg-env job global env", "NEXT": "env arg", "AGAIN": "job", "JOB": "env", "OWN": ""} {
		if got.Env[name] != want {
			t.Errorf("%s is %q, want %q", name, got.Env[name], want)
		}
	}
}

func TestAFoldersFilesAreDated2020(t *testing.T) {
	b := newBench(t)
	folder := tasks.Image{Dir: b.put(pack(t, "d/", "d/a=1", "d/b=>d/a", "l->d"))}
	for _, env := range []tasks.Environment{{Image: folder}, {Image: folder, Harness: &folder}} {
		got := b.build(env)
		if len(got.entries) < 4 {
			t.Fatalf("got %q", got.entries)
		}
		for name, h := range got.headers {
			if name != "." && h.ModTime.UTC().Year() != 2020 {
				t.Errorf("%s is dated %v", name, h.ModTime)
			}
		}
	}
}

func TestBadDockerfiles(t *testing.T) {
	b := newBench(t)
	for text, want := range map[string]string{
		"FORM scratch":                                 "Dockerfile:1: unknown instruction: FORM",
		"# nothing":                                    "Dockerfile",
		"FROM $UNSET":                                  "name is empty",
		"FROM --platform=linux/arm64 scratch":          "--platform=linux/arm64 is not supported",
		"FROM scratch\n\nONBUILD RUN x":                "Dockerfile:3 (ONBUILD RUN x): ONBUILD is not supported",
		"FROM scratch\nADD http://127.0.0.1/x /":       "ADD from a URL",
		"FROM scratch\nRUN --mount=type=secret,id=a x": "--mount=type=secret is not supported",
		"FROM scratch\nCOPY absent /":                  "Dockerfile:2 (COPY absent /): absent is not found",
		"FROM scratch\nCOPY --chown=nobody * /":        `no user "nobody"`,
		"FROM scratch\nCOPY --parents a /":             "Dockerfile:2: unknown flag: --parents",
		"FROM scratch\nENV A=${B:?needed}":             "B: needed",
		"FROM scratch AS a\nCOPY --from=a / /":         "circle",
	} {
		b.refused(tasks.Environment{Image: tasks.Image{Dockerfile: text}}, want)
	}
}

// smallRoot is a shell and a few tools, from the default image.
func smallRoot(t *testing.T, h *host.Host) []byte {
	wanted := regexp.MustCompile(`^\./(bin|lib|lib64|tmp/|usr/bin/(sh|dash|cat|rm|mkdir|ln|id|chmod|date)|usr/lib64/.+|etc/(passwd|group)|` +
		`usr/lib/x86_64-linux-gnu/(ld-linux|libc\.so|libselinux|libpcre2-8).*)$`)
	root, err := (&image.Store{Host: h}).Open(t.Context(), tasks.Image{})
	must(t, err)
	from, fill := io.Pipe()
	go func() { fill.CloseWithError(errors.Join(root.WriteTar(t.Context(), fill), root.Close())) }()
	var small bytes.Buffer
	r, w := tar.NewReader(from), tar.NewWriter(&small)
	for h, err := r.Next(); err != io.EOF; h, err = r.Next() {
		if must(t, err); wanted.MatchString(h.Name) {
			must(t, w.WriteHeader(h))
			_, err = io.Copy(w, r)
			must(t, err)
		}
	}
	_, err = io.Copy(io.Discard, from)
	must(t, errors.Join(err, w.Close()))
	return small.Bytes()
}

func TestCommands(t *testing.T) {
	b, h := newBench(t), workertest.Host(t)
	b.store.Runtime = workertest.Runtime(t, h, workertest.RuntimeName())
	proxy, open := "first", 0
	b.store.Network = func(context.Context, sandbox.Sandbox) (map[string]string, func(), error) {
		env := map[string]string{"http_proxy": proxy}
		if open++; proxy == "down" {
			proxy = "up"
		}
		return env, func() { open-- }, nil
	}
	small := "root.tar=" + string(smallRoot(t, h))
	env := tasks.Environment{Image: tasks.Image{Dockerfile: `FROM scratch AS base
ADD root.tar /
FROM base AS builder
ARG WORD=arg
WORKDIR /out
RUN echo $WORD $http_proxy > word && ln word twin && echo x > brief && mkdir d && ln -s d l && rm /usr/bin/chmod
RUN ["rm", "brief", "l"]
RUN --mount=type=cache,target=/out/.cache/a/b --mount=source=note,target=/note \
  cat /note > .cache/a/b/x && mkdir l && cat .cache/a/b/x > l/bound && date -ur /note +%Y > year
RUN --network=none <<EOF
#!/bin/sh
echo "offline$http_proxy" > script
EOF
RUN cat > heredoc <<EOF && test ! -e /note -a ! -e /usr/bin/chmod -a ! -e d/bound
$WORD
EOF
FROM base
COPY --from=builder /out /out
USER nobody
SHELL ["/bin/sh", "-ec"]
RUN id -u > /tmp/who
`, Context: b.put(pack(t, small, "note=one"))}, Env: map[string]string{"MINE": "env"}, Setup: []string{"echo $MINE $(id -u) > set"}}
	got := b.build(env)
	ours := slices.DeleteFunc(slices.Clone(got.entries), func(e string) bool { return !regexp.MustCompile(`^(out|tmp|workspace|proc|dev|\.)`).MatchString(e) })
	want := []string{
		"out/", "out/d/", "out/heredoc=arg\n", "out/l/", "out/l/bound=one", "out/script=offline\n", "out/twin=arg first\n", "out/word=>out/twin",
		"out/year=2020\n", "tmp/", "tmp/who=65534\n", "workspace/", "workspace/set=env 0\n",
	}
	if !slices.Equal(ours, want) || got.headers["workspace"].Uid != 65534 || got.Env["http_proxy"] != "" || open != 0 {
		t.Errorf("got %q with %v and %d proxies left\nwant %q", ours, got.Env, open, want)
	}

	// Neither another proxy nor a comment is a reason to run anything.
	proxy, b.notices = "second", ""
	env.Image.Dockerfile = "# a comment\n" + env.Image.Dockerfile
	if again := b.build(env); !slices.Equal(again.entries, got.entries) || b.notices != "" {
		t.Errorf("it was built again:\n%s", b.notices)
	}

	env.Setup = append(env.Setup, "cat set; echo no good >&2; exit 3")
	b.refused(env, "setup[1]", "exit status 3\n", "\nenv 0", "\nno good")
	if strings.Count(b.notices, "building") != 1 || open != 0 {
		t.Errorf("%d proxies are left, and only the new step should have run:\n%s", open, b.notices)
	}

	proxy, env.Setup[1] = "down", "echo $http_proxy >> tries; test $http_proxy = up || { echo 502 Bad Gateway; exit 1; }"
	if !slices.Contains(b.build(env).entries, "workspace/tries=up\n") {
		t.Error("a step that met a passing fault did not start afresh")
	}
}

func TestCommandsRunOnARootThatHoldsProcAndDevices(t *testing.T) {
	b, h := newBench(t), workertest.Host(t)
	b.store.Runtime = workertest.Runtime(t, h, workertest.RuntimeName())
	var kernels bytes.Buffer
	w := tar.NewWriter(&kernels)
	for _, header := range []*tar.Header{
		{Name: "./", Typeflag: tar.TypeDir}, {Name: "./proc/", Typeflag: tar.TypeDir}, {Name: "./proc/version"},
		{Name: "./sys/fs/", Typeflag: tar.TypeDir}, {Name: "./dev/pts/", Typeflag: tar.TypeDir},
		{Name: "./dev/null", Typeflag: tar.TypeChar}, {Name: "./disk", Typeflag: tar.TypeBlock},
		{Name: "./dev/twin", Typeflag: tar.TypeLink, Linkname: "./dev/null"},
		{Name: "./dev/stdout", Typeflag: tar.TypeSymlink, Linkname: "/nowhere"}, {Name: "./dev/urandom"},
		{Name: "./dev/file"}, {Name: "./linked", Typeflag: tar.TypeLink, Linkname: "./dev/file"},
	} {
		header.Mode = 0o755
		must(t, w.WriteHeader(header))
	}
	must(t, w.Close())
	got := b.build(tasks.Environment{Image: tasks.Image{
		Context: b.put(pack(t, "root.tar="+string(smallRoot(t, h)), "kernels.tar="+kernels.String())),
		Dockerfile: `FROM scratch
ADD root.tar kernels.tar /
RUN test -c /dev/null -a -c /dev/urandom -a -e /proc/self -a -f /linked -a ! -e /disk
RUN echo ran > /dev/stdout && echo 1 > /one
COPY kernels.tar /proc/late
RUN cat /one > /two`,
	}})
	if !slices.Contains(got.entries, "two=1\n") {
		t.Errorf("got %q", got.entries)
	}
}
