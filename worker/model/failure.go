package model

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/worker/apierror"
)

// cause is what a failed request says of where the fault lies.
type cause int

const (
	// hopeless is never the model's doing, and does not pass: the policy, the key or the bill.
	hopeless cause = iota
	// limited and unavailable are never the model's doing, and may pass.
	limited
	unavailable
	// broken may pass, and may be the model's doing.
	broken
	// silent is a request that time ran out on.
	silent
	// refused does not pass, and may be the model's doing.
	refused
	// The rest come from a server that works.
	tooLong
	tooLarge
	unreadable
	cutShort
	oldTokenField
)

// failure is a request that got no reply.
type failure struct {
	cause  cause
	reason string
	// response, if there was one, is closed.
	response *http.Response
}

// wordings are how servers say what their status does not tell.
var wordings = []struct {
	cause   cause
	pattern *regexp.Regexp
}{
	{hopeless, anyOf(`insufficient_quota`)},
	{oldTokenField, anyOf(`use 'max_completion_tokens' instead`)},
	{tooLong, anyOf(
		`context_length_exceeded`, `maximum context length`, `exceeds the context window`, `string_above_max_length`, // OpenAI, and vLLM after it
		`max_(completion_)?tokens'? is too large`, `request too large for`, // more than its limit on rate will ever let through
		`maximum model length`, `max_model_len`, `context length is only`, `max_tokens must be at least 1, got`, // vLLM
		`longer than the model\W+s context length`, `exceeds the maximum allowed length`, // SGLang
		`exceed_context_size_error`, `exceeds the available context size`, `larger than the max context size`, // llama.cpp
		`prompt is too long`, `max_tokens\W+exceed context limit`, // Anthropic
		`exceeds the maximum number of tokens allowed`,                         // Gemini
		`tokens \+ \Wmax_new_tokens\W must be`, `inputs\W must have less than`, // TGI
		`ContextWindowExceeded`,
	)},
	{cutShort, anyOf(`max_tokens or model output limit was reached`)},
	{unreadable, anyOf(
		`failed to parse input at pos`, `failed to parse tool call arguments`, `output that does not match the expected`, // llama.cpp
		`tool_use_failed`, `error parsing tool call`,
	)},
}

func anyOf(patterns ...string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)` + strings.Join(patterns, "|"))
}

// classify takes an answer that holds no reply. Its reason is not yet free of the key.
func classify(response *http.Response, body []byte, problem error) *failure {
	status := response.StatusCode
	f := &failure{cause: refused, response: response, reason: strings.TrimSpace(fmt.Sprintf("it answered %d %s", status, http.StatusText(status)))}
	if status == http.StatusUnauthorized { // whose text often quotes a part of the key
		f.cause, f.reason = hopeless, f.reason+"; check the model's secret"
		return f
	}
	if problem != nil {
		f.reason += " with " + problem.Error()
	}
	reported := apierror.Parse(body)
	if message := apierror.Explain(body).Message; message != "" {
		f.reason += ": " + message
	}
	// vLLM calls any error in a 200 a bad request, so only the codes that are never the request's doing are believed.
	if status/100 == 2 && reported != nil && slices.Contains([]int{402, 429, 503, 529}, reported.Status) {
		status = reported.Status
	}
	switch {
	case status == http.StatusNotFound:
		f.reason += "; check the model's name, and its url, which usually ends in /v1"
	case status == http.StatusPaymentRequired:
		f.cause = hopeless
	case status == http.StatusTooManyRequests:
		f.cause = limited
	case status == http.StatusServiceUnavailable, status == 529:
		f.cause = unavailable
	case status >= 500, status/100 == 2, status == http.StatusRequestTimeout, status == http.StatusConflict:
		f.cause = broken
	}
	if status/100 == 2 && reported == nil {
		return f
	}
	// An error may go on to quote the model, so the wording that comes first is the server's own.
	head, first := body[:min(len(body), 4<<10)], len(body)
	for _, w := range wordings {
		if w.cause == hopeless && f.cause != limited {
			continue
		}
		if at := w.pattern.FindIndex(head); at != nil && at[0] < first {
			f.cause, first = w.cause, at[0]
		}
	}
	return f
}
