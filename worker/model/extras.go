package model

import (
	"bytes"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
)

// extras are the fields of a reply that mean nothing to us, and that its server may need
// back: Gemini's thought_signature, or OpenRouter's reasoning_details.
type extras map[string]json.RawMessage

// extrasIn leaves out the fields that are known, and those that hold nothing.
func extrasIn(object json.RawMessage, known ...string) (e extras) {
	_ = json.Unmarshal(object, &e) // or there are none
	maps.DeleteFunc(e, func(name string, value json.RawMessage) bool {
		return slices.Contains(known, name) || string(value) == "null" || string(value) == "[]"
	})
	return e
}

func (e extras) size() (n int) {
	for name, value := range e {
		n += len(name) + len(value)
	}
	return n
}

// marshal adds the extras to an object's own fields, or puts them in their place.
func (e extras) marshal(object any) ([]byte, error) {
	data, err := json.Marshal(object)
	if err != nil || len(e) == 0 {
		return data, err
	}
	fields := extras{}
	err = json.Unmarshal(data, &fields)
	maps.Copy(fields, e)
	if err != nil {
		return nil, err
	}
	return json.Marshal(fields)
}

// replyExtras are those of a message, and of each of its calls.
type replyExtras struct {
	message          extras
	calls, functions []extras
}

func parseExtras(body []byte, r *reply) (e replyExtras) {
	var wire struct {
		Choices []struct{ Message json.RawMessage }
	}
	var message struct {
		Content   json.RawMessage
		ToolCalls []json.RawMessage `json:"tool_calls"`
	}
	if json.Unmarshal(body, &wire) != nil || json.Unmarshal(wire.Choices[0].Message, &message) != nil {
		return e
	}
	known := []string{"role", "tool_calls", "refusal", "annotations"}
	if !bytes.HasPrefix(message.Content, []byte("[")) { // a list of parts may hold signed reasoning
		known = append(known, "content")
	}
	if r.reasoningContent {
		known = append(known, "reasoning_content")
	} else if r.Reasoning != "" {
		known = append(known, "reasoning")
	}
	e.message = extrasIn(wire.Choices[0].Message, known...)
	for _, call := range message.ToolCalls {
		var inner struct{ Function json.RawMessage }
		_ = json.Unmarshal(call, &inner) // parseReply has read it
		e.calls = append(e.calls, extrasIn(call, "id", "type", "function", "index"))
		e.functions = append(e.functions, extrasIn(inner.Function, "name", "arguments"))
	}
	return e
}

func (e replyExtras) size() int {
	n := e.message.size()
	for i := range e.calls {
		n += e.calls[i].size() + e.functions[i].size()
	}
	return n
}

// addTo returns a copy of the reply's message that holds the extras.
func (e replyExtras) addTo(m wireMessage) wireMessage {
	m.extras, m.ToolCalls = e.message, slices.Clone(m.ToolCalls)
	for i := range e.calls {
		m.ToolCalls[i].extras, m.ToolCalls[i].Function.extras = e.calls[i], e.functions[i]
	}
	return m
}

func (m wireMessage) MarshalJSON() ([]byte, error) {
	type plain wireMessage
	return m.extras.marshal(plain(m))
}

func (c wireCall) MarshalJSON() ([]byte, error) {
	type plain wireCall
	return c.extras.marshal(plain(c))
}

func (f wireFunction) MarshalJSON() ([]byte, error) {
	type plain wireFunction
	return f.extras.marshal(plain(f))
}

// wantsSignature is how a server refuses a reply that it did not write itself, such as a control's.
var wantsSignature = regexp.MustCompile(`(?i)signature|thinking.block|reasoning.(details|item)|encrypted`)
