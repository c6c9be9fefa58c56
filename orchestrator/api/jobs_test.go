package api

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

func TestEveryFormOfSubmissionIsTheSameJob(t *testing.T) {
	f := newFixture(t)
	made := decode[NewToken](t, f.as("root", access.Admin).expect(201, "POST /v1/tokens", TokenRequest{User: "ann", Role: access.User, Quota: 3}))
	ann := caller{f, made.Token, made.Secret}
	first := ann.expect(201, "POST /v1/jobs?priority=-2&concurrency=5", jobText, "Idempotency-Key", "k", "Content-Type", "application/x-www-form-urlencoded")
	job := decode[Submitted](t, first)
	got := f.farm.submission(job.ID)
	if got.Owner != "ann" || got.Key != "k" || got.Priority != -2 || got.Concurrency != 5 || got.Quota != 3 || string(got.Source) != jobText {
		t.Errorf("the farm got %+v", got)
	}
	ann.expect(200, "GET "+first.Header.Get("Location"), nil)
	ann.expect(200, "POST /v1/jobs", JobRequest{Job: jobText, Key: "k"})
	for _, request := range []JobRequest{{Job: jobText, Priority: 7}, {Plan: job.Plan, Source: jobText, Priority: 7}} {
		again := f.farm.submission(decode[Submitted](t, ann.expect(201, "POST /v1/jobs", request)).ID)
		if again.Plan != job.Plan || again.Priority != 7 || string(again.Source) != jobText {
			t.Errorf("%+v became %+v", request, again)
		}
	}
}

func TestBadRequestsSayWhatIsWrong(t *testing.T) {
	f := newFixture(t)
	root, private := f.as("root", access.Admin), filepath.Join(t.TempDir(), "private")
	if err := os.WriteFile(private, []byte("private"), 0o600); err != nil {
		t.Fatal(err)
	}
	type object = map[string]any
	for _, c := range []struct {
		status int
		route  string
		body   any
		want   string
	}{
		{400, "POST /v1/jobs", nil, "body is required"},
		{422, "POST /v1/jobs", jobText + "rolouts: 2\n", "job.yaml:4:1"},
		{422, "POST /v1/jobs", strings.Replace(jobText, "id: a,", "id: a, files: {x: {from: "+private+"}},", 1), "reads no files"},
		{422, "POST /v1/jobs", object{}, "either job"},
		{422, "POST /v1/jobs", object{"tasks": []any{}}, "body.tasks: unexpected property"},
		{422, "POST /v1/jobs", object{"job": jobText, "priority": 1000}, "body.priority"},
		{422, "POST /v1/jobs", object{"plan": "../x"}, "body.plan"},
		{422, "POST /v1/jobs", object{"plan": blob.Digest(nil)}, blob.Digest(nil)},
		{422, "POST /v1/jobs?idempotency_key=a", JobRequest{Job: jobText, Key: "b"}, "two different"},
		{422, "POST /v1/jobs?concurency=1", jobText, "query.concurency"},
		{422, "GET /v1/jobs?state=done", nil, "cancelling"},
		{422, "GET /v1/jobs?after=none", nil, "names no job"},
		{422, "POST /v1/blobs/missing", Digests{[]string{"../x"}}, "digests[0]"},
		{422, "PUT /v1/blobs/" + blob.Digest(nil), "other", blob.Digest([]byte("other"))},
		{422, "POST /v1/tokens", TokenRequest{User: "../x", Role: access.User}, "user's name"},
		{422, "POST /v1/tokens", TokenRequest{User: "x", Role: "boss"}, "body.role"},
		{404, "DELETE /v1/tokens/0123456789abcdef", nil, "no token"},
	} {
		if detail := root.expect(c.status, c.route, c.body).detail(t); !strings.Contains(detail, c.want) {
			t.Errorf("%s with %v says %q, want %q in it", c.route, c.body, detail, c.want)
		}
	}
	root.expect(400, "POST /v1/jobs", jobText, "Content-Type", "application/json")
	if jobs := must(f.farm.List(t.Context()))(t); len(jobs) > 0 || must(f.Blobs.Has(t.Context(), blob.Digest([]byte("other"))))(t) {
		t.Errorf("a bad request left a blob, or the jobs %+v", jobs)
	}
}

func TestTheFarmsErrorsHaveTheirStatuses(t *testing.T) {
	f := newFixture(t)
	ann := f.as("ann", access.User)
	for err, status := range map[error]int{
		orchestrator.ErrKeyReused: 409, orchestrator.ErrUnfinished: 409, orchestrator.ErrTooManyJobs: 429,
		errors.New("NATS is away"): 503, fs.ErrNotExist: 503,
	} {
		f.farm.fail(err)
		a := ann.expect(status, "POST /v1/jobs", jobText)
		if !strings.Contains(a.detail(t), err.Error()) || (a.Header.Get("Retry-After") != "") != (status != 409) {
			t.Errorf("%v gave %v %s", err, a.Header, a.body)
		}
	}
}

func TestUsersSeeOnlyTheirOwnJobs(t *testing.T) {
	f := newFixture(t)
	ann, bob, viewer := f.as("ann", access.User), f.as("bob", access.User), f.as("vi", access.Viewer)
	routes := []string{"GET /v1/jobs/job0", "GET /v1/jobs/job0/files", "GET /v1/jobs/job0/files/_job.yaml", "POST /v1/jobs/job0/cancel", "POST /v1/jobs/job0/retry"}
	var before []string
	for _, route := range routes {
		before = append(before, bob.expect(404, route, nil).body)
	}
	if err := f.farm.Results(ann.submitJob()).Create(t.Context(), "_job.yaml", store.Bytes(nil)); err != nil {
		t.Fatal(err)
	}
	for i, route := range routes {
		if after := bob.expect(404, route, nil).body; after != before[i] {
			t.Errorf("%s shows that the job exists: %s", route, after)
		}
	}
	if job := decode[orchestrator.Status](t, viewer.expect(200, routes[0], nil)); job.State != orchestrator.StateRunning {
		t.Errorf("another user made the job %s", job.State)
	}
	for _, route := range routes {
		f.as("ann", access.User).expect(200, route, nil)
	}
	if strings.Contains(bob.expect(200, "GET /v1/workers", nil).body, "private") || !strings.Contains(viewer.expect(200, "GET /v1/workers", nil).body, "private") {
		t.Error("a worker's last fault is for viewers, and not for users")
	}

	bob.submitJob()
	ann.submitJob()
	ann.expect(200, "POST /v1/jobs/"+ann.submitJob()+"/cancel", nil)
	for _, c := range []struct {
		caller
		query, want string
	}{
		{ann, "", "[job3 job2][job0]"}, {bob, "", "[job1]"}, {bob, "owner=ann", "[]"}, {viewer, "", "[job3 job2][job1 job0]"},
		{viewer, "owner=bob", "[job1]"}, {viewer, "state=cancelled,finished", "[job3]"}, {viewer, "name=other", "[]"},
	} {
		got := ""
		for after, more := "", true; more; more = after != "" {
			page := decode[JobList](t, c.expect(200, "GET /v1/jobs?limit=2&after="+after+"&"+c.query, nil))
			var ids []string
			for _, job := range page.Jobs {
				ids = append(ids, job.ID)
			}
			got, after = got+fmt.Sprint(ids), page.Next
		}
		if got != c.want {
			t.Errorf("%s with %q got %s, want %s", c.token.User, c.query, got, c.want)
		}
	}
}

func TestADigestIsOfNoUseWithoutItsContent(t *testing.T) {
	f, dir := newFixture(t), t.TempDir()
	const hidden = "the hidden test"
	text := "tasks: [{id: a, prompt: p, score: {type: script, run: sh t, files: {t: {from: t}}}}]\nagent: nop\n"
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "job.yaml"), []byte(text), 0o600), os.WriteFile(filepath.Join(dir, "t"), []byte(hidden), 0o600)); err != nil {
		t.Fatal(err)
	}
	local := blob.Dir(t.TempDir())
	compiled := must(datasets.Compile(t.Context(), filepath.Join(dir, "job.yaml"), local))(t)
	needed, secret := must(plan.Check(t.Context(), local, compiled.Digest))(t), blob.Digest([]byte(hidden))
	if !slices.Contains(needed, secret) {
		t.Fatalf("the plan needs %v, and not the test", needed)
	}
	upload := func(c caller, digests []string) {
		for _, digest := range digests {
			c.expect(204, "PUT /v1/blobs/"+digest, io.Reader(must(local.Open(t.Context(), digest))(t)))
		}
	}
	missing := func(c caller) []string {
		return decode[Digests](t, c.expect(200, "POST /v1/blobs/missing", Digests{needed})).Digests
	}
	ann, bob, request := f.as("ann", access.User), f.as("bob", access.User), JobRequest{Plan: compiled.Digest}
	upload(bob, slices.DeleteFunc(slices.Clone(needed), func(digest string) bool { return digest == secret }))
	before := bob.expect(422, "POST /v1/jobs", request).body

	upload(ann, missing(ann))
	ann.expect(201, "POST /v1/jobs", request)
	if after := bob.expect(422, "POST /v1/jobs", request).body; after != before || !slices.Equal(missing(bob), []string{secret}) || len(missing(ann)) > 0 {
		t.Errorf("bob lacks %v and ann %v; his refusal went from %s to %s", missing(bob), missing(ann), before, after)
	}
	bob.expect(422, "PUT /v1/blobs/"+secret, "a guess")
	own := decode[Submitted](t, bob.expect(201, "POST /v1/jobs", jobText))
	bob.expect(422, "POST /v1/jobs", JobRequest{Plan: own.Plan, SourceBlob: secret})
	f.as("cy", access.User).expect(422, "POST /v1/jobs", JobRequest{Plan: own.Plan})

	upload(bob, missing(bob))
	request.SourceBlob = secret
	if got := f.farm.submission(decode[Submitted](t, bob.expect(201, "POST /v1/jobs", request)).ID); string(got.Source) != hidden {
		t.Errorf("the source is %q", got.Source)
	}
}

func TestFiles(t *testing.T) {
	f := newFixture(t)
	ann := f.as("ann", access.User)
	id, content := ann.submitJob(), make([]byte, 6<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	put := func(name string, data []byte) {
		if err := f.farm.Results(id).Replace(t.Context(), name, store.Bytes(data)); err != nil {
			t.Fatal(err)
		}
	}
	const part = "part-0000000000-0000.parquet"
	put(part, content)
	put("_private", content[:1])
	files := "GET /v1/jobs/" + id + "/files"
	if list := decode[FileList](t, ann.expect(200, files, nil)).Files; len(list) != 1 || list[0].Name != part || list[0].Size != int64(len(content)) {
		t.Errorf("the files are %+v", list)
	}
	for _, name := range []string{"_private", "_summary.json", "..%2F..%2Faudit"} {
		ann.expect(404, files+"/"+name, nil)
	}
	whole := ann.expect(200, files+"/"+part, nil)
	tag := whole.Header.Get("ETag")
	if end := ann.expect(206, files+"/"+part, nil, "Range", "bytes=-8", "If-Range", tag); whole.body != string(content) || end.body != string(content[len(content)-8:]) {
		t.Error("the file, or its end, came with other bytes")
	}
	ann.expect(304, files+"/"+part, nil, "If-None-Match", tag)
	put(part, bytes.ToUpper(content[:100]))
	ann.expect(200, files+"/"+part, nil, "Range", "bytes=-8", "If-Range", tag)
}
