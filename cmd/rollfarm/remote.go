package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/client"
)

const (
	// A command waits this long for a farm that has answered it before, and so is likely to be restarting.
	patience = 2 * time.Minute
	// It waits this long for one that has not, whose address may well be wrong.
	firstPatience = 3 * time.Second
	// callTimeout bounds a small request to a server that hangs.
	callTimeout = 45 * time.Second
)

// remoteFlags say which farm a command speaks to, and as whom.
type remoteFlags struct{ server, token, tokenFile, ca string }

func (f *remoteFlags) register(cmd *cobra.Command) {
	// The variables are read in open, or --help would print the token.
	cmd.Flags().StringVar(&f.server, "server", "", "the farm's `URL`, or several with commas between (default: $ROLLFARM_URL, or "+client.DefaultAddress+")")
	cmd.Flags().StringVar(&f.token, "token", "", "log in with `TOKEN`, which others on this host can then see (default: $ROLLFARM_TOKEN)")
	cmd.Flags().StringVar(&f.tokenFile, "token-file", "", "read the token from `FILE`")
	cmd.Flags().StringVar(&f.ca, "ca", "", "also trust the certificates in `FILE` (default: $ROLLFARM_CA)")
}

func (f *remoteFlags) open() (*client.Client, error) {
	token := cmp.Or(f.token, os.Getenv("ROLLFARM_TOKEN"))
	if f.tokenFile != "" {
		if f.token != "" {
			return nil, usagef("give --token or --token-file, not both")
		}
		data, err := os.ReadFile(f.tokenFile)
		if err != nil {
			return nil, usagef("read the token: %w", err)
		}
		if token = string(data); strings.TrimSpace(token) == "" {
			return nil, usagef("%s holds no token", f.tokenFile)
		}
	}
	if strings.ContainsFunc(strings.TrimSpace(token), func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII }) {
		return nil, usagef("a token is one word of printable ASCII; give only the line that `rollfarm token create` printed")
	}
	c, err := client.New(cmp.Or(f.server, os.Getenv("ROLLFARM_URL"), client.DefaultAddress), token, cmp.Or(f.ca, os.Getenv("ROLLFARM_CA")))
	if err != nil {
		return nil, usageError{err}
	}
	return c, nil
}

// remote is a farm as one command sees it. It is safe for concurrent use once a request has worked.
type remote struct {
	*client.Client
	display *progress
	// patience is how long faults may last before the command gives up.
	patience time.Duration
}

func (f *remoteFlags) connect(cmd *cobra.Command) (*remote, error) {
	c, err := f.open()
	return &remote{Client: c, display: newProgress(cmd.ErrOrStderr()), patience: firstPatience}, err
}

// call is for a command of one request, which has no body.
func (f *remoteFlags) call(cmd *cobra.Command, method, path string, out any) error {
	farm, err := f.connect(cmd)
	if err != nil {
		return err
	}
	return farm.call(cmd.Context(), method, path, nil, out)
}

// call makes a request that is safe to repeat.
func (r *remote) call(ctx context.Context, method, path string, in, out any) error {
	return r.persist(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		return r.Call(ctx, method, path, in, out)
	})
}

// localError is a fault of this host, which waiting for the farm does not mend.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// persist repeats try while the farm's faults may pass.
func (r *remote) persist(ctx context.Context, try func() error) error {
	var since time.Time
	var final error
	said := false
	err := client.Persist(ctx, func(err error) {
		if !said && time.Since(since) > time.Second {
			said = true
			r.display.notice("Trying again: " + oneLine(err.Error()))
		}
	}, func() error {
		err := try()
		if since.IsZero() {
			since = time.Now()
		}
		if r.patience < patience && (err == nil || errors.As(err, new(*client.Refusal))) {
			r.patience = patience
		}
		if errors.As(err, new(localError)) || time.Since(since) > r.patience {
			final = err
			return nil
		}
		return err
	})
	return explain(cmp.Or(final, err))
}

// explain makes what a server said fit for a terminal, and marks bad input as such.
func explain(err error) error {
	refusal, ok := errors.AsType[*client.Refusal](err)
	switch {
	case errors.Is(err, context.Canceled):
		return errInterrupted
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return usagef("%w; --ca or ROLLFARM_CA must name the farm's certificate, or the one that signed it", err)
	case errors.As(err, new(x509.HostnameError)):
		return usagef("%w; use an address that the farm's certificate has in subjectAltName", err)
	case !ok:
		return err
	}
	safe := &client.Refusal{Status: refusal.Status, Detail: oneLine(refusal.Detail)}
	switch {
	case safe.Status == http.StatusUnauthorized:
		return usageError{fmt.Errorf("%w (set ROLLFARM_TOKEN, or pass --token-file)", safe)}
	case mayWantTLS(safe):
		return usageError{fmt.Errorf("%w; if it uses TLS, start its address with https://", safe)}
	case client.Passing(safe):
		return safe
	}
	return usageError{safe}
}

// mayWantTLS knows all that a TLS port says to plain HTTP.
func mayWantTLS(refusal *client.Refusal) bool {
	return refusal.Detail == "the server answered 400 Bad Request"
}

var errInterrupted = errors.New("interrupted")

func jobURL(id string) string { return "/v1/jobs/" + url.PathEscape(id) }
