package egress

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"

	"github.com/rollfarm/rollfarm/worker/apierror"
)

// maxPeek is how much of an answer is held back, to see whether it is an error.
const maxPeek = 64 << 10

// modelPath is where a model writes. Elsewhere an error in a 200 may be an ordinary answer, as in JSON-RPC.
var modelPath = regexp.MustCompile(`/(chat|completions|messages|responses)$`)

// outcome is what came of one try.
type outcome struct {
	response *http.Response
	err      error
	// status is the response's, or the one that the error in its body stands for. It is zero without a response.
	status int
	// reported is an error that the response's own status does not tell of.
	reported *apierror.Error
	// stream is set for a model's stream, which may yet report an error as it is read.
	stream *apierror.Stream
}

func (o outcome) String() string {
	if o.err != nil {
		return o.err.Error()
	}
	text := fmt.Sprintf("it answered %d %s", o.response.StatusCode, http.StatusText(o.response.StatusCode))
	if o.reported != nil {
		text += " with the error: " + o.reported.Message
	}
	return text
}

// examine looks at the start of a response's body, and leaves all of it to be read.
func examine(c call, response *http.Response, err error) outcome {
	o := outcome{response: response, err: err}
	if err != nil {
		return o
	}
	o.status = response.StatusCode
	switch kind := response.Header.Get("Content-Type"); {
	case o.status == http.StatusBadRequest, o.status == http.StatusUnprocessableEntity:
		if reported := apierror.Explain(peek(response, func() bool { return false })); isAboutAccount(reported) {
			o.report(reported)
		}
	case o.status/100 != 2 || c.method != http.MethodPost || !modelPath.MatchString(c.url.Path):
	case strings.Contains(kind, "event-stream") || strings.Contains(kind, "ndjson") || asksForStream(c):
		o.stream = new(apierror.Stream)
		response.Body = readCloser{io.TeeReader(response.Body, o.stream), response.Body}
		head := peek(response, func() bool { return o.stream.Begun })
		o.report(cmp.Or(o.stream.Error, apierror.Parse(head)))
	default:
		o.report(apierror.Parse(peek(response, func() bool { return false })))
	}
	return o
}

// report takes the status from an error in the body, if there is one.
func (o *outcome) report(reported *apierror.Error) {
	if reported == nil {
		return
	}
	o.reported, o.status = reported, cmp.Or(reported.Status, http.StatusBadGateway)
	if isAboutAccount(reported) {
		o.status = http.StatusPaymentRequired
	}
}

// lateError is one that the stream reported after the start that examine saw. Call it once the body has been read.
func (o outcome) lateError() *apierror.Error {
	if o.stream == nil || o.reported != nil {
		return nil
	}
	_, _ = o.stream.Write([]byte("\n")) // the last line may lack its end
	return o.stream.Error
}

func isAboutAccount(e *apierror.Error) bool {
	return apierror.SpeaksOfAccount(e.Kind + " " + e.Message)
}

func asksForStream(c call) bool {
	var request struct{ Stream bool }
	_ = json.Unmarshal(c.body, &request) // or it does not
	return request.Stream
}

// peek reads a body until there is enough of it, and puts back what it read, and any failure to read.
func peek(response *http.Response, enough func() bool) []byte {
	var head []byte
	var rest io.Reader = response.Body
	for piece := make([]byte, 4<<10); len(head) < maxPeek && !enough(); {
		n, err := response.Body.Read(piece)
		if head = append(head, piece[:n]...); err != nil {
			rest = failedReader{err}
			break
		}
	}
	response.Body = readCloser{io.MultiReader(bytes.NewReader(head), rest), response.Body}
	return head
}

type readCloser struct {
	io.Reader
	io.Closer
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }
