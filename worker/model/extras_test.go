package model_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
)

const (
	signedCall = `{"extra_content":{"google":{"thought_signature":"c2ln"}},` +
		`"function":{"arguments":"{}","name":"shell","own":1},"id":"a","type":"function"}`
	signedReply = `{"content":"","reasoning":"hm","reasoning_content":"hm","reasoning_details":[{"data":"x"}],` +
		`"role":"assistant","tool_calls":[` + signedCall + `]}`
)

func replyWith(message string) http.HandlerFunc {
	return mt.Status(200, `{"choices": [{"finish_reason": "tool_calls", "message": `+message+`}]}`)
}

func TestAServerGetsItsOwnFieldsBack(t *testing.T) {
	const call = `"role":"assistant",` +
		`"tool_calls":[{"function":{"arguments":"{}","name":"shell"},"id":"a","type":"function"}]}`
	const parts = `{"content":[{"signature":"c2ln","thinking":"hm","type":"thinking"}],` + call
	const empty = `{"content":"","reasoning_content":"",` + call
	for message, want := range map[string]string{
		signedReply: signedReply,
		parts:       parts,
		`{"content":null,"reasoning_content":"","audio":null,"annotations":[],` + call: empty,
	} {
		a, server := agentFor(t, mt.Turns(replyWith(message), mt.Say("")))
		expect(t, endOf(t, a, echo{}), "exited")
		expect(t, asJSON(server.Requests()[1].Fields["messages"].([]any)[1]), want)
	}
}

func TestAServerThatRefusesItsOwnFieldsGetsNone(t *testing.T) {
	a, server := agentFor(t, func(r mt.Request) http.HandlerFunc {
		if strings.Contains(asJSON(r.Fields), "extra_content") {
			return mt.Status(400, "extra_content is unsupported")
		}
		return mt.Turns(replyWith(signedReply), replyWith(signedReply), mt.Say(""))(r)
	})
	expect(t, fmt.Sprint(endOf(t, a, echo{}), " ", len(server.Requests())), "exited 5")
}

// Invariant 2: the control's call is not signed, and that is no outage.
func TestAModelEarnsNoNullFromAServerThatWantsSignatures(t *testing.T) {
	a, _ := agentFor(t, func(r mt.Request) http.HandlerFunc {
		if r.Turn() == 0 {
			return replyWith(signedReply)
		} else if !strings.Contains(asJSON(r.Fields), "thought_signature") {
			return mt.Status(400, `[{"error": {"message": "Function call is missing a thought_signature."}}]`)
		}
		return mt.Status(400, "what the model wrote is not allowed")
	})
	expect(t, endOf(t, a, echo{}), "rejected")
}
