// Package client makes requests of a farm, for the command line and for workers.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"
)

// DefaultAddress is where `rollfarm serve` listens unless told otherwise.
const DefaultAddress = "127.0.0.1:7433"

// Client is safe for concurrent use.
type Client struct {
	// HTTP adds the token to each request.
	HTTP    *http.Client
	servers []string
	current atomic.Uint32
}

// New returns a client of the servers: one URL or HOST:PORT, or several of one farm, with
// commas between. caFile may name certificates to trust beside the system's.
func New(servers, token, caFile string) (*Client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 32
	// Without pings, each retry would go down the same dead connection.
	transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: 10 * time.Second, PingTimeout: 10 * time.Second}
	c := &Client{HTTP: &http.Client{
		Transport:     bearer{transport, strings.TrimSpace(token)},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }, // the token goes nowhere else
	}}
	for server := range strings.SplitSeq(servers, ",") {
		if server = strings.TrimSpace(server); !strings.Contains(server, "://") {
			server = "http://" + server
		}
		u, err := url.Parse(server)
		if err != nil || u.Host == "" || u.User != nil || u.Scheme != "http" && u.Scheme != "https" {
			return nil, errors.New("the server's address is not valid; write it like https://farm.example.org:7433")
		}
		c.servers = append(c.servers, strings.TrimRight(server, "/"))
	}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("read the certificate to trust: %w", err)
		}
		roots, err := x509.SystemCertPool()
		if err != nil {
			roots = x509.NewCertPool()
		}
		if !roots.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s holds no PEM certificate", caFile)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return c, nil
}

type bearer struct {
	next  http.RoundTripper
	token string
}

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	if b.token != "" {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+b.token)
	}
	return b.next.RoundTrip(r)
}

// Server returns the URL of the server in use.
func (c *Client) Server() string { return c.servers[int(c.current.Load())%len(c.servers)] }

// GiveUpOn moves on to the next server, if this one is still in use.
func (c *Client) GiveUpOn(server string) {
	if n := c.current.Load(); c.servers[int(n)%len(c.servers)] == server {
		c.current.CompareAndSwap(n, n+1)
	}
}

// Refusal is a server's answer with a status of 300 or more.
type Refusal struct {
	Status int
	Detail string
}

func (r *Refusal) Error() string { return r.Detail }

// ReadRefusal takes the reason from a response, which it closes.
func ReadRefusal(response *http.Response) *Refusal {
	var problem struct{ Detail string }
	if response.Body != nil {
		_ = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&problem)
		_ = response.Body.Close()
	}
	if problem.Detail == "" {
		problem.Detail = "the server answered " + response.Status
	}
	return &Refusal{response.StatusCode, problem.Detail}
}

// Passing reports whether the same request may work later.
func Passing(err error) bool {
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		return refusal.Status >= 500 || refusal.Status == http.StatusTooManyRequests || refusal.Status == http.StatusRequestTimeout
	}
	return err != nil && !errors.As(err, new(*tls.CertificateVerificationError)) && !errors.Is(err, http.ErrSchemeMismatch)
}

// Do makes one request. Unless there is an error, the caller closes the response.
func (c *Client) Do(ctx context.Context, method, path, contentType string, body io.Reader) (*http.Response, error) {
	server := c.Server()
	request, err := http.NewRequestWithContext(ctx, method, server+path, body)
	if err != nil {
		return nil, err
	}
	if contentType != "" {
		request.Header.Set("Content-Type", contentType)
	}
	response, err := c.HTTP.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = fmt.Errorf("cannot reach the farm at %s: %w", server, failure.Err)
	} else if err == nil && response.StatusCode >= 300 {
		err = ReadRefusal(response)
	}
	if err != nil {
		if Passing(err) && !errors.Is(ctx.Err(), context.Canceled) {
			c.GiveUpOn(server)
		}
		return nil, err
	}
	return response, nil
}

// Call sends in as JSON and decodes the answer into out. Either may be nil.
func (c *Client) Call(ctx context.Context, method, path string, in, out any) error {
	var body io.Reader
	contentType := ""
	if in != nil {
		data, err := json.Marshal(in)
		if err != nil {
			return err
		}
		body, contentType = bytes.NewReader(data), "application/json"
	}
	response, err := c.Do(ctx, method, path, contentType, body)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if out != nil {
		if err := json.NewDecoder(response.Body).Decode(out); err != nil {
			return fmt.Errorf("read the farm's answer: %w", err)
		}
	}
	return nil
}

// Persist repeats try while its error is Passing and ctx lasts, and returns the last error.
// onWait may be nil.
func Persist(ctx context.Context, onWait func(error), try func() error) error {
	for wait := 100 * time.Millisecond; ; wait = min(2*wait, 3*time.Second) {
		err := try()
		if !Passing(err) || ctx.Err() != nil {
			return err
		}
		if onWait != nil {
			onWait(err)
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return err
		}
	}
}
