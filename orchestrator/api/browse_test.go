package api

import (
	"io"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestDashboardDataIsItsOwners(t *testing.T) {
	f := newFixture(t)
	ann, bob, viewer := f.as("ann", access.User), f.as("bob", access.User), f.as("vic", access.Viewer)
	id, bobs := ann.submitJob(), bob.submitJob()
	err := f.farm.Results(id).Create(t.Context(), "part-0.parquet", func(w io.Writer) error {
		part := datasets.NewPartWriter(w, nil)
		if err := part.Write(tasks.Result{RolloutID: id + "-0", TaskID: "sum", Status: tasks.StatusScored, Reward: new(0.25), Completion: "four"}); err != nil {
			return err
		}
		return part.Close()
	})
	if err != nil {
		t.Fatal(err)
	}
	job := "GET /v1/jobs/" + id
	for route, want := range map[string]string{
		job + "/overview": `"value":0.25`, job + "/grid?task=su": `"task_id":"sum"`, job + "/rollouts/" + id + "-0": `"completion":"four"`, job + "/compare/" + id: `"tasks":1`,
	} {
		for _, c := range []caller{ann, viewer} {
			if body := c.expect(200, route, nil).body; !strings.Contains(body, want) {
				t.Errorf("%s lacks %s: %s", route, want, body)
			}
		}
		bob.expect(404, route, nil) // though the index is in memory by now
	}
	bob.expect(404, "GET /v1/jobs/"+bobs+"/compare/"+id, nil)
	bob.expect(404, "GET /v1/jobs/"+bobs+"/rollouts/"+id+"-0", nil)
	for _, query := range []string{"offset=-1", "limit=0", "samples=5000", "order=up", "colour=red"} {
		ann.expect(422, job+"/grid?"+query, nil)
	}

	page := f.nobody().expect(200, "GET /", nil)
	if policy := page.Header.Get("Content-Security-Policy"); !strings.Contains(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("the page's policy is %q", policy)
	}
	for want, c := range map[Visitor]caller{{}: f.nobody(), {"vic", access.Viewer}: viewer} {
		if got := decode[Visitor](t, c.expect(200, "GET /v1/whoami", nil)); got != want {
			t.Errorf("%+v is taken for %+v", want, got)
		}
	}
}
