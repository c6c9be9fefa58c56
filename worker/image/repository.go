package image

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// repository is one job's access to a repository of a registry.
type repository struct {
	*remote.Puller
	name name.Repository
	// login says that its requests may carry the host's credentials.
	login bool
}

// openRepository asks nothing of the registry yet.
func (b *build) openRepository(repo name.Repository) (*repository, error) {
	if !isPlainPath(repo.RepositoryStr()) {
		return nil, failf(notAReference)
	}
	r := &repository{name: repo, login: b.Policy.lends(repo, b.job.Owner)}
	way, err := b.Policy.gateway().Registry(b.ctx, repo.RegistryStr(), b.Policy.trusts())
	if err != nil {
		return nil, r.judge(err)
	}
	auth := remote.WithAuth(authn.Anonymous)
	if r.login {
		auth = remote.WithAuthFromKeychain(authn.DefaultKeychain)
	}
	r.Puller, err = remote.NewPuller(auth, remote.WithUserAgent("rollfarm"),
		remote.WithTransport(patientTransport{way, &b.pauses, r.login, b.Host.Notice}),
		remote.WithRetryBackoff(remote.Backoff{Steps: 1})) // the rollout is retried
	return r, err
}

// digestOf asks what a tag means, by HEAD, since Docker Hub counts each GET of a manifest against its limit.
func (b *build) digestOf(r *repository, tag name.Reference) (v1.Hash, error) {
	head, err := r.Head(b.ctx, tag)
	if err == nil {
		return head.Digest, nil
	}
	answer, answered := errors.AsType[*transport.Error](err)
	if errors.As(err, new(*url.Error)) && !answered || answered && answer.StatusCode == http.StatusTooManyRequests {
		return v1.Hash{}, err
	}
	// Some registries take no HEAD, or give no digest with it. And only a GET is told why it is refused.
	found, err := r.Get(b.ctx, tag)
	if err != nil {
		return v1.Hash{}, err
	}
	return found.Digest, nil
}

// judge tells a refusal, the registry's or the policy's, from a fault that may pass.
func (r *repository) judge(err error) error {
	if egress.IsRefusal(err) {
		return &sandbox.BuildError{Reason: "the pull is not permitted: " + err.Error(), OnThisHost: true}
	}
	answer, ok := errors.AsType[*transport.Error](err)
	if !ok {
		return err
	}
	switch answer.StatusCode {
	case http.StatusUnauthorized, http.StatusForbidden:
		advice := "`docker login` on the worker"
		if !r.login {
			advice = fmt.Sprintf("if the image is private, have the worker's operator add --lend-login %s", r.name)
		}
		reason := fmt.Sprintf("access is denied; check the name, or %s: %v", advice, answer)
		return &sandbox.BuildError{Reason: reason, OnThisHost: true}
	case http.StatusNotFound, http.StatusBadRequest, http.StatusGone:
		return failf("the registry does not have it; check the name and the tag: %v", answer)
	}
	return err
}
