package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestLiveSandboxes(t *testing.T) {
	f := startLiveFarm(t, workertest.RuntimeName(), nil)
	for name, test := range map[string]func(*testing.T, visitor){
		"Commands": liveCommands, "Streams": liveStreams, "Background": liveBackground, "Files": liveFiles, "Archives": liveArchives,
		"Snapshots": liveSnapshots, "Reaping": liveReaping, "Sources": liveSources, "Scores": liveScores, "ScoresInPlace": liveScoresInPlace,
	} {
		t.Run(name, func(t *testing.T) { test(t, f.visitor(t)) })
	}
}

func liveCommands(t *testing.T, v visitor) {
	b := v.create(nil)
	got := b.exec(object{"command": `echo "$PWD $A $(id -u) ${BASH:+bash} $#"; cat >&2; exit 3`, "cwd": "/etc", "env": object{"A": "a b"}, "user": "nobody", "stdin": "in"})
	if got.Stdout != "/etc a b 65534 bash 0\n" || got.Stderr != "in" || got.ExitCode != 3 {
		t.Errorf("%+v", got)
	}
	if got := b.exec(object{"argv": []string{"no-such-program"}}); got.ExitCode != 127 {
		t.Errorf("%+v", got)
	}
	input := make([]byte, 50<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)
	if got := b.exec(object{"argv": []string{"sha256sum"}, "stdin_base64": input}); !strings.HasPrefix(got.Stdout, fmt.Sprintf("%x", sha256.Sum256(input))) {
		t.Errorf("%+v", got)
	}
	if got := b.exec(object{"argv": []string{"cat"}, "stdin_base64": input[:9999], "encoding": "base64"}); got.Stdout != base64.StdEncoding.EncodeToString(input[:9999]) {
		t.Error("binary output was changed")
	}
	long := slices.Repeat([]string{strings.Repeat("x", 64<<10)}, 16)
	if got := b.exec(object{"argv": append([]string{"printf", "%s"}, long...), "max_output": 2 << 20}); len(got.Stdout) != 1<<20 {
		t.Errorf("%d bytes of arguments came back: %s", len(got.Stdout), got.Stderr)
	}
	b.prints("printf %s '"+strings.Repeat("é$", 300_000)+"' | wc -c", "900000")
	if got := b.exec(object{"command": "seq 100000", "max_output": 14}); !got.Truncated || got.Stdout != "1\n2\n3\n4\n[588881 bytes left out]\n100000\n" {
		t.Errorf("%+v", got)
	}

	b.sh("sleep 1001 &")
	if got := b.exec(object{"command": "setsid sleep 1002 & echo early; sleep 1002", "timeout": 2}); got.Status != "timeout" || got.Stdout != "early\n" {
		t.Errorf("%+v", got)
	}
	b.prints(sleepers("1001"), "1")
	b.prints(sleepers("1002"), "0")
	for _, bad := range []object{{}, {"command": "a", "argv": []string{"b"}}, {"command": "a\x00"}, {"command": "a", "timeout": -1}, {"comand": "a"}, {"command": 1}, {"command": "a", "encoding": "hex"}} {
		v.refused(b.route("POST /exec"), bad, 422, "invalid")
	}
	b.destroy()
	b.destroy()
	v.refused(b.route("POST /exec"), object{"command": "true"}, 410, "sandbox_ended")
	v.refused("GET /v1/sandboxes/nothing", nil, 404, "sandbox_not_found")
}

func liveStreams(t *testing.T, v visitor) {
	b := v.create(nil)
	start := func(command string) (next func() livewire.ExecEvent, hangUp func() error) {
		response := v.open(b.route("POST /exec/stream"), object{"command": command})
		lines := json.NewDecoder(response.Body)
		return func() (event livewire.ExecEvent) {
			for event == (livewire.ExecEvent{}) {
				if err := lines.Decode(&event); err != nil {
					t.Fatal(err)
				}
			}
			return event
		}, response.Body.Close
	}
	next, hangUp := start(`printf 'a\303'; until [ -e go ]; do sleep 0.02; done; printf '\251'; exit 4`)
	first := next()
	b.sh("touch go")
	if second, last := next(), next(); first.Stdout != "a" || second.Stdout != "é" || last.Exit == nil || last.Exit.ExitCode != 4 {
		t.Errorf("%+v %+v %+v", first, second, last)
	}
	_ = hangUp()

	next, hangUp = start("sleep 1003 & echo; wait")
	next()
	await(t, "the command", func() bool { return b.sh(sleepers("1003")) == "1" })
	_ = hangUp()
	await(t, "its end", func() bool { return b.sh(sleepers("1003")) == "0" })

	next, hangUp = start("echo; sleep 1004")
	defer func() { _ = hangUp() }()
	next()
	b.destroy()
	if last := next(); last.Error == nil || !livewire.SandboxEnded.Has(last.Error) {
		t.Errorf("%+v", last)
	}
}

func liveBackground(t *testing.T, v visitor) {
	b := v.create(nil)
	defer b.destroy()
	start := func(request object) string {
		return "/processes/" + answerOf[livewire.Process](v, b.route("POST /processes"), request).ID
	}
	look := func(route string) livewire.Process { return answerOf[livewire.Process](v, b.route(route), nil) }

	p := start(object{"command": "cat; until [ -e /tmp/go ]; do sleep 0.02; done; echo two; echo err >&2; exit 5", "stdin": "one\n", "user": "nobody"})
	await(t, "its output", func() bool { got := look("GET " + p); return got.Stdout == "one\n" && got.Status == "running" })
	b.snapshot(object{"lifetime": 1}) // it is not in the way
	b.sh("touch /tmp/go")
	if got := look("GET " + p + "?stdout_offset=4&wait=60"); got.Status != "exited" || *got.ExitCode != 5 || got.Stdout != "two\n" || got.Stderr != "err\n" || got.StdoutOffset != 8 {
		t.Errorf("%+v", got)
	}
	p = start(object{"command": "setsid sleep 1005 & sleep 1005"})
	await(t, "both", func() bool { return b.sh(sleepers("1005")) == "2" })
	if got := look("DELETE " + p); got.Status != "killed" {
		t.Errorf("%+v", got)
	}
	b.prints(sleepers("1005"), "0")
	if got := look("GET " + start(object{"argv": []string{"sleep", "1006"}, "timeout": 0.2}) + "?wait=60"); got.Status != "timeout" {
		t.Errorf("%+v", got)
	}
	v.refused(b.route("GET /processes/p0"), nil, 404, "process_not_found")
}

func liveFiles(t *testing.T, v visitor) {
	b := v.create(nil)
	defer b.destroy()
	content := make([]byte, 5<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	v.do(b.route("PUT /file?path=a/b%20c/d&mode=600"), content)
	v.do(b.route("PUT /file?path=a/.empty"), []byte{})
	b.prints("ln -s 'b c/d' a/link; mkfifo a/pipe; mkdir -m 700 shut; stat -c %a a/b*/d", "600")
	if !bytes.Equal(v.do(b.route("GET /file?path=a/link"), nil), content) || !bytes.Equal(v.do(b.route("GET /file?path=a/link&offset=7&length=3"), nil), content[7:10]) {
		t.Error("the file was changed")
	}
	if got := fmt.Sprint(answerOf[livewire.Directory](v, b.route("GET /directory?path=a"), nil)); got != "{[{.empty file} {b c directory} {link link} {pipe other}] false}" {
		t.Error(got)
	}
	v.refused(b.route("GET /file?path=no/such"), nil, 404, "file_not_found")
	v.refused(b.route("GET /file?path=a"), nil, 409, "is_a_directory")
	v.refused(b.route("PUT /file?path=a"), content, 409, "is_a_directory")
	v.refused(b.route("PUT /file?path=a/link/x"), content, 409, "not_a_directory")
	v.refused(b.route("GET /directory?path=a/link"), nil, 409, "not_a_directory")
	v.refused(b.route("GET /file?path=a/link&user=nobody"), nil, 403, "permission_denied")
	v.refused(b.route("GET /file?path=shut/x&user=nobody"), nil, 403, "permission_denied")
	v.refused(b.route("PUT /file?path=/etc/new/x&user=nobody"), content, 403, "permission_denied")
	v.refused(b.route("GET /file?path=a/link&limit=1000"), nil, 413, "too_large")
	v.refused(b.route("GET /file?path=a/pipe"), nil, 409, "file_error")
	v.refused(b.route("GET /file?path=a/link&user=stranger"), nil, 422, "invalid")
	v.refused(b.route("GET /file?pth=a"), nil, 422, "invalid")
}

func tarOfTexts(namesAndTexts ...string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for file := range slices.Chunk(namesAndTexts, 2) {
		_ = w.WriteHeader(&tar.Header{Name: file[0], Mode: 0o755, Size: int64(len(file[1]))})
		_, _ = io.WriteString(w, file[1])
	}
	_ = w.Close()
	return archive.Bytes()
}

func liveArchives(t *testing.T, v visitor) {
	b := v.create(nil)
	defer b.destroy()
	v.do(b.route("PUT /archive?path=/tmp/in&user=nobody"), tarOfTexts("./run", "echo ran", "sub/data", "42"))
	b.prints("ln -s run /tmp/in/link; stat -c %U:%a /tmp/in/sub/data", "nobody:755")
	var names []string
	entries := tar.NewReader(bytes.NewReader(v.do(b.route("GET /archive?path=/tmp/in"), nil)))
	for h, err := entries.Next(); err == nil; h, err = entries.Next() {
		text, _ := io.ReadAll(entries)
		names = append(names, h.Name+"="+h.Linkname+string(text))
	}
	if got := strings.Join(names, " "); got != "link=run run=echo ran sub/= sub/data=42" {
		t.Error(got)
	}
	v.refused(b.route("GET /archive?path=/tmp/in&limit=100"), nil, 413, "too_large")
	v.refused(b.route("GET /archive?path=/tmp/none"), nil, 404, "file_not_found")
	v.refused(b.route("PUT /archive?path=/etc&user=nobody"), tarOfTexts("x", ""), 403, "permission_denied")
	for _, bad := range [][]byte{tarOfTexts("../out", ""), tarOfTexts(".wh.run", ""), tarOfTexts("cut", strings.Repeat("x", 9999))[:2000], bytes.Repeat([]byte("no tar"), 999)} {
		v.refused(b.route("PUT /archive?path=/tmp/in"), bad, 422, "invalid")
	}
	b.prints("/tmp/in/run; ls /tmp/out 2>/dev/null; true", "ran")
}
