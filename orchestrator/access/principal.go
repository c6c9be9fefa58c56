// Package access says who makes a request of a farm, and keeps a record of what they did.
package access

import (
	"context"
	"slices"
)

// Role says what a token may do.
type Role string

const (
	// Viewer reads every job and changes nothing.
	Viewer Role = "viewer"
	// User submits jobs, and sees and touches only those.
	User Role = "user"
	// Worker joins the fleet, and does nothing else.
	Worker Role = "worker"
	// Admin does everything.
	Admin Role = "admin"
)

// Roles lists them all.
var Roles = []Role{Viewer, User, Worker, Admin}

// Principal is who makes a request. The zero value may do nothing.
type Principal struct {
	User    string `json:"user"`
	Role    Role   `json:"role"`
	TokenID string `json:"token_id,omitempty"`
	// Quota bounds the user's concurrent sandboxes; zero means no bound.
	Quota int `json:"quota,omitempty"`
}

// Local makes the requests that come without a token to a server on loopback, and pass CheckLocal.
var Local = Principal{User: "local", Role: Admin}

// May reports whether p can do what takes a role. A user may do what a viewer may, within what Sees allows.
func (p Principal) May(needed Role) bool {
	return slices.Contains(Roles, needed) && (p.Role == Admin || p.Role == needed || p.Role == User && needed == Viewer)
}

// Sees reports whether p may know of what belongs to owner.
func (p Principal) Sees(owner string) bool {
	return p.Role == Admin || p.Role == Viewer || p.Role == User && p.User == owner
}

type principalKey struct{}

// With returns a context that carries p.
func With(ctx context.Context, p Principal) context.Context {
	return context.WithValue(ctx, principalKey{}, p)
}

// From returns who makes the request that ctx belongs to, or the zero Principal.
func From(ctx context.Context) Principal {
	p, _ := ctx.Value(principalKey{}).(Principal)
	return p
}
