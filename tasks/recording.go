package tasks

// Recording is what a rollout's sandboxes were answered over HTTP, for a replay to serve.
type Recording struct {
	Replies []Reply `json:"replies"`
	// Truncated says that there were more requests, or longer replies, than are kept.
	Truncated bool `json:"truncated,omitempty"`
}

// Reply is the answer to one request. Of the request it keeps no path, header or body, which may hold credentials.
type Reply struct {
	// Request is a digest of all that tells one request from another.
	Request string `json:"request"`
	Method  string `json:"method"`
	// To is a host, or "endpoint NAME".
	To string `json:"to"`
	// Status is zero if the client gave up first.
	Status  int64    `json:"status"`
	Headers []Header `json:"headers,omitempty"`
	Body    []byte   `json:"body,omitempty"`
	// Broken says that the reply ended early, after Body.
	Broken bool `json:"broken,omitempty"`
	// Missing says why the reply was not kept, or is empty.
	Missing string `json:"missing,omitempty"`
}

// Header is one line of a reply's head.
type Header struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}
