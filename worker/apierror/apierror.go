// Package apierror reads the errors of models' servers, which an HTTP status does not always tell.
// An error may quote the request or the model, so it alone never shows who is to blame.
package apierror

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Error is what a server reports in a body, or in one event of a stream.
type Error struct {
	// Status is the HTTP status that the error's code or type stands for, or zero.
	Status int
	// Kind is its code and type, in words.
	Kind    string
	Message string
}

// interruptions are the values of finish_reason with which a server gives up on a reply.
var interruptions = []string{"abort", "aborted", "error", "insufficient_system_resource"}

// Parse returns the error in a JSON body or in a whole stream, or nil.
func Parse(body []byte) *Error {
	if json.Valid(body) {
		return fromJSON(body)
	}
	var stream Stream
	_, _ = stream.Write(append(slices.Clip(body), '\n'))
	return stream.Error
}

// Explain is Parse for a body that is known to be a failure's, and so is never nil.
func Explain(body []byte) *Error { return cmp.Or(Parse(body), describe(body), &Error{}) }

func fromJSON(data []byte) *Error {
	if data = bytes.TrimSpace(data); bytes.HasPrefix(data, []byte("[")) { // Gemini puts its error in a list
		var list []json.RawMessage
		if json.Unmarshal(data, &list) != nil || len(list) == 0 {
			return nil
		}
		data = list[0]
	}
	var wire struct {
		Type, Object string
		Error        json.RawMessage
		Response     struct{ Error json.RawMessage } // OpenAI's response.failed
		Choices      []struct {
			Error        json.RawMessage
			FinishReason string `json:"finish_reason"`
		}
	}
	_ = json.Unmarshal(data, &wire) // a field of another form stays empty
	if e := cmp.Or(describe(wire.Error), describe(wire.Response.Error)); e != nil {
		return e
	}
	for _, choice := range wire.Choices {
		if e := describe(choice.Error); e != nil {
			return e
		} else if slices.Contains(interruptions, choice.FinishReason) {
			return &Error{Message: "a completion that ended with " + strconv.Quote(choice.FinishReason)}
		}
	}
	if wire.Type == "error" || wire.Type == "response.failed" || wire.Object == "error" {
		return describe(data)
	}
	return nil
}

// statuses are those of the types that Anthropic and OpenAI give in place of a number.
var statuses = map[string]int{
	"invalid_request_error": http.StatusBadRequest, "context_length_exceeded": http.StatusBadRequest,
	"authentication_error": http.StatusUnauthorized, "permission_error": http.StatusForbidden,
	"billing_error": http.StatusPaymentRequired, "not_found_error": http.StatusNotFound,
	"request_too_large": http.StatusRequestEntityTooLarge, "rate_limit_error": http.StatusTooManyRequests,
	"rate_limit_exceeded": http.StatusTooManyRequests, "overloaded_error": http.StatusServiceUnavailable,
}

// describe reads the value of an "error" field. Some servers send an empty one with every success.
func describe(value json.RawMessage) *Error {
	if slices.Contains([]string{"", "null", "false", `""`, "{}", "[]"}, string(value)) {
		return nil
	}
	var wire struct{ Message, Detail, Code, Type json.RawMessage }
	_ = json.Unmarshal(value, &wire) // or it is only text
	code, kind := textOf(wire.Code), textOf(wire.Type)
	e := &Error{Kind: strings.TrimSpace(code + " " + kind)}
	e.Message = cmp.Or(textOf(wire.Message), textOf(wire.Detail), textOf(value))
	if e.Status, _ = strconv.Atoi(code); e.Status < 400 || e.Status > 599 {
		e.Status = cmp.Or(statuses[code], statuses[kind])
	}
	return e
}

func textOf(value json.RawMessage) string {
	var text string
	if json.Unmarshal(value, &text) != nil {
		text = string(value)
	}
	return strings.TrimSpace(text)
}

var accountWording = regexp.MustCompile(`(?i)` + strings.Join([]string{
	`credit balance`, `(api|specified|workspace) usage limit`, `organization has been disabled`, // Anthropic
	`billing`, `exceeded your current quota`, // OpenAI
	`budget.?(has been |limit )?exceeded`, `exceeded.?budget`, `over budget`, // LiteLLM
	`arrearage`, `account is in good standing`, // Alibaba
	`api.key.(not valid|invalid|expired)`, `(incorrect|invalid).api.key`, // Gemini and xAI, with a 400
	`(insufficient|not enough|out of|no (more|remaining)).(\w+ )?(credit|balance|funds|quota)`,
	`(credits?|balance|quota).(\w+ ){0,2}(too low|insufficient|exhausted|depleted|exceeded|used up)`,
	`spend(ing)?.(limit|cap)`, `payment.required`, `余额不足`,
}, "|"))

// SpeaksOfAccount reports whether text says that the credit, the quota or the key has run out.
func SpeaksOfAccount(text string) bool { return accountWording.MatchString(text) }
