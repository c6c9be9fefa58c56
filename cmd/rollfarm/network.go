//go:build linux

package main

import (
	"context"
	"os"
	"regexp"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// networkFlags are the operator's say in where sandboxes and keys may go.
type networkFlags struct {
	allowPrivate, secrets []string
	distrustJob           bool
}

func (f *networkFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&f.allowPrivate, "allow-private", nil, "permit a private `HOST|CIDR[:PORT]` to builds, and to jobs that allow it (repeatable)")
	cmd.Flags().StringArrayVar(&f.secrets, "secret", nil, "`NAME=HOST[:PORT]` lets endpoints at HOST use the key in the environment variable NAME (repeatable)")
}

// Lower case is left out of what an error may quote, since it could be a key given by mistake.
var conventionalName = regexp.MustCompile(`^[A-Z_][A-Z0-9_]{0,63}$`)

// policy takes the secrets out of the environment, so that no child process inherits them.
func (f *networkFlags) policy() (policy egress.Policy, err error) {
	for _, entry := range f.allowPrivate {
		if err := policy.AllowPrivate(entry); err != nil {
			return policy, usagef("--allow-private: %w", err)
		}
	}
	for _, entry := range f.secrets {
		name, destination, _ := strings.Cut(entry, "=")
		value := os.Getenv(name)
		if value == "" {
			if !conventionalName.MatchString(name) {
				name = "that it names"
			}
			return policy, usagef("--secret takes NAME=HOST[:PORT], and the environment variable %s is not set; export the key in it", name)
		}
		if err := policy.AddSecret(name, value, destination); err != nil {
			return policy, usagef("--secret: %w", err)
		}
		defer func() { _ = os.Unsetenv(name) }()
	}
	return policy, nil
}

// open returns the gateway for a job that runs on its author's own machine.
func (f *networkFlags) open(compiled datasets.Compiled, notice func(string)) (*egress.Gateway, error) {
	policy, err := f.policy()
	if err != nil {
		return nil, err
	}
	if !f.distrustJob {
		policy.TrustJob(compiled.Destinations)
	}
	if err := policy.Check(compiled.Manifest.Agent.Servers()); err != nil {
		return nil, usageError{err}
	}
	return egress.New(policy, showRefusals(notice)), nil
}

// showRefusals tells of the first few different ones, since most clients hide a proxy's answer.
func showRefusals(notice func(string)) func(string) {
	var mu sync.Mutex
	shown := map[string]bool{}
	return func(reason string) {
		mu.Lock()
		defer mu.Unlock()
		if shown[reason] || len(shown) > shownFaults {
			return
		}
		if shown[reason] = true; len(shown) > shownFaults {
			notice("note: further refused requests are not shown")
		} else {
			notice("note: refused a sandbox's request: " + reason)
		}
	}
}

func buildNetwork(gateway *egress.Gateway) image.Network {
	return func(ctx context.Context, box sandbox.Sandbox) (map[string]string, func(), error) {
		session, err := gateway.OpenBuild(ctx, box)
		if err != nil {
			return nil, nil, err
		}
		return session.Env, session.Close, nil
	}
}
