package model_test

import (
	"testing"

	"github.com/rollfarm/rollfarm/worker/egress"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
)

func TestAPlaceholderKeyStaysInReplies(t *testing.T) {
	a, _ := agentFor(t, mt.Turns(mt.Status(200, `{"choices": [{"message": {"content": "EMPTY = 0"}}]}`)))
	var policy egress.Policy
	policy.TrustJob(nil)
	err := policy.AddSecret("KEY", "EMPTY", "127.0.0.1")
	if err != nil {
		t.Fatal(err)
	}
	if a.Client, err = egress.New(policy, nil).Client("model", a.Model.Endpoint); err != nil {
		t.Fatal(err)
	}
	outcome, err := a.Converse(t.Context(), "", "prompt", nil)
	if err != nil || outcome.Completion != "EMPTY = 0" {
		t.Errorf("got %q and %v", outcome.Completion, err)
	}
}
