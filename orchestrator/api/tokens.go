package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// TokenRequest asks for a new token.
type TokenRequest struct {
	User      string      `json:"user" doc:"Tokens of the same user own the same jobs."`
	Role      access.Role `json:"role" enum:"viewer,user,worker,admin"`
	Quota     int         `json:"quota,omitempty" minimum:"0" maximum:"1000000" doc:"The most sandboxes at once; 0 sets no bound."`
	ExpiresIn int64       `json:"expires_in,omitempty" minimum:"0" maximum:"3153600000" doc:"Seconds until the token ends; 0 means never."`
}

// NewToken is the only answer that holds a secret.
type NewToken struct {
	access.Token
	Secret string `json:"token" doc:"The secret, which cannot be shown again."`
}

// TokenList is every token that was ever made, the oldest first.
type TokenList struct {
	Tokens []access.Token `json:"tokens" nullable:"false"`
}

type tokenInput struct {
	ID string `path:"id"`
}

func (s *server) addTokens() {
	admin := rule{role: access.Admin}
	operation(s, "POST /v1/tokens", "createToken", "Make a token", admin, s.createToken, succeedsWith(http.StatusCreated))
	operation(s, "DELETE /v1/tokens/{id}", "revokeToken", "Revoke a token", admin, s.revokeToken)
	operation(s, "GET /v1/tokens", "listTokens", "List tokens", admin, func(ctx context.Context, _ *struct{}) (*reply[TokenList], error) {
		tokens, err := s.Tokens.List(ctx)
		return &reply[TokenList]{TokenList{tokens}}, err
	})
}

func (s *server) createToken(ctx context.Context, in *struct{ Body TokenRequest }) (*reply[NewToken], error) {
	wanted := access.Token{User: in.Body.User, Role: in.Body.Role, Quota: in.Body.Quota}
	wanted.MadeBy = cmp.Or(access.From(ctx).TokenID, access.MadeWithoutToken)
	if in.Body.ExpiresIn > 0 {
		wanted.Expires = time.Now().UTC().Add(time.Duration(in.Body.ExpiresIn) * time.Second)
	}
	token, secret, err := s.Tokens.Create(ctx, wanted)
	if errors.Is(err, access.ErrInvalid) {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	} else if err != nil {
		return nil, err
	}
	describeToken(ctx, token)
	return &reply[NewToken]{NewToken{token, secret}}, nil
}

func (s *server) revokeToken(ctx context.Context, in *tokenInput) (*reply[access.Token], error) {
	unknown := problem(http.StatusNotFound, "no token has this id; `rollfarm token list` shows the ids")
	if !access.IsID(in.ID) {
		return nil, unknown
	}
	describe(ctx, in.ID, "")
	token, err := s.Tokens.Revoke(ctx, in.ID)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, unknown
	} else if err != nil {
		return nil, err
	}
	describeToken(ctx, token)
	return &reply[access.Token]{token}, nil
}

func describeToken(ctx context.Context, token access.Token) {
	describe(ctx, token.ID, fmt.Sprintf("user %s, role %s", token.User, token.Role))
}
