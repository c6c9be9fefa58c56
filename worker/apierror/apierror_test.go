package apierror_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/rollfarm/rollfarm/worker/apierror"
)

var bodies = map[string]string{
	`{"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}`: "400 no",
	`[{"error": {"code": 400, "message": "no"}}]`:                                    "400 no",
	`{"object": "error", "message": "no", "code": 500}`:                              "500 no",
	`{"error": "no"}`: "0 no",
	`{"choices": [{"message": {}, "error": {"code": 502, "message": "no"}}]}`:                            "502 no",
	"data: {\"choices\": []}\n\ndata: {\"error\": {\"code\": 400, \"message\": \"no\"}}\n\ndata: [DONE]": "400 no",
	"event: error\r\ndata: {\"error\": {\"type\": \"overloaded_error\", \"message\": \"no\"}}\r\n\r\n":   "503 no",
	"event: error\ndata: no\n\n": "0 no",
	": wait\n\ndata:{\"choices\": [{\"finish_reason\": \"error\"}]}\n": "" +
		`0 a completion that ended with "error"`,
	"data: {\"type\": \"response.failed\", \"response\": {\"error\": {\"message\": \"no\"}}}\n\n": "0 no",
	"error: {\"code\": 500, \"message\": \"no\"}\n\n":                                             "500 no",
	"{\"message\": {\"content\": \"a\"}}\n{\"error\": \"no\"}\n":                                  "0 no",

	`{"error": null, "choices": [{"message": {"content": "error"}}]}`: "",
	`{"message": "sent"}`: "",
	"data: {\"type\": \"response.completed\", \"response\": {\"error\": null}}\n\n": "",
	"<html>error: no": "",
}

func TestFormsOfErrors(t *testing.T) {
	for body, want := range bodies {
		got := ""
		if e := apierror.Parse([]byte(body)); e != nil {
			got = fmt.Sprint(e.Status, " ", e.Message)
		}
		if got != want {
			t.Errorf("%q: got %q, want %q", body, got, want)
		}
	}
}

func FuzzStream(f *testing.F) {
	for body := range bodies {
		f.Add(body, uint8(3))
	}
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		var whole, pieces apierror.Stream
		_, _ = whole.Write([]byte(text))
		for rest := []byte(text); len(rest) > 0; {
			n, _ := pieces.Write(rest[:min(len(rest), 1+int(size))])
			rest = rest[n:]
		}
		if fmt.Sprint(whole.Error, whole.Begun) != fmt.Sprint(pieces.Error, pieces.Begun) {
			t.Errorf("whole %v, and in pieces %v", whole.Error, pieces.Error)
		}
		quoted, _ := json.Marshal(text)
		if e := apierror.Parse(fmt.Appendf(nil, "data: {\"choices\": [{\"text\": %s}]}\n\n", quoted)); e != nil {
			t.Errorf("a model's text passes for the error %v", e)
		}
	})
}
