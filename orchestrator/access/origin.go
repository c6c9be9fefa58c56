package access

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

// A token's MadeBy is the id of the token whose request made it, or else one of these.
const (
	// MadeByServer marks the tokens that a server gives its operator, by a file or a variable.
	MadeByServer = "server"
	// MadeWithoutToken marks those made by a request without authentication.
	MadeWithoutToken = "no_token"
	// MadeByUnknown marks those of release 0.1.0 whose making is not in the audit log.
	MadeByUnknown = "unknown"
)

// ByOrigin returns the tokens that work, under MadeByServer, MadeWithoutToken and MadeByUnknown.
// A token that another made has that one's origin, even if the other has been revoked since.
func (t *Tokens) ByOrigin(ctx context.Context) (map[string][]Token, error) {
	all, err := t.List(ctx)
	if err != nil {
		return nil, err
	}
	makers := map[string]string{}
	for _, token := range all {
		makers[token.ID] = token.MadeBy
	}
	groups := map[string][]Token{}
	for _, token := range all {
		origin := token.MadeBy
		for steps := 0; IsID(origin) && steps < len(all); steps++ {
			origin = makers[origin]
		}
		if origin != MadeByServer && origin != MadeWithoutToken {
			origin = MadeByUnknown
		}
		if token.Check() == nil {
			groups[origin] = append(groups[origin], token)
		}
	}
	return groups, nil
}

// HasOperator reports whether an admin's token works that the operator is known to hold, or to have given out.
func (t *Tokens) HasOperator(ctx context.Context) (bool, error) {
	groups, err := t.ByOrigin(ctx)
	return slices.ContainsFunc(groups[MadeByServer], func(token Token) bool { return token.Role == Admin }), err
}

// Vouch records that secret is one that the operator holds. It does nothing if that is no token.
func (t *Tokens) Vouch(ctx context.Context, secret string) error {
	id := hash(secret)[:idDigits]
	r, _, err := t.table.Get(ctx, id)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if t.learn(r); r.MadeBy == MadeByServer {
		return nil
	}
	return t.setMaker(ctx, id, MadeByServer)
}

func (t *Tokens) setMaker(ctx context.Context, id, maker string) error {
	_, err := t.table.Update(ctx, id, func(r *record) error {
		r.MadeBy = maker
		return nil
	})
	return err
}

// Migration is what Migrate did.
type Migration struct {
	// Tokens counts those that release 0.1.0 had stored.
	Tokens int
	// Revoked has the ids of those whose revocation had been lost.
	Revoked []string
}

// Migrate completes the tokens of release 0.1.0 from the audit log. That release did not record who made a token,
// and could lose a revocation, but it synced a line for each.
func (t *Tokens) Migrate(ctx context.Context, audit *Audit) (Migration, error) {
	all, err := t.List(ctx)
	old := slices.DeleteFunc(all, func(token Token) bool { return token.MadeBy != "" })
	if err != nil || len(old) == 0 {
		return Migration{}, err
	}
	makers, revoked := map[string]string{}, map[string]bool{}
	err = audit.each(func(e Event) {
		switch {
		case e.Outcome == Done && e.Action == "POST /v1/tokens":
			makers[e.Target] = cmp.Or(e.TokenID, MadeWithoutToken)
		case e.Outcome == Done && e.Action == "DELETE /v1/tokens/{id}":
			revoked[e.Target] = true
		}
	})
	if err != nil {
		return Migration{}, fmt.Errorf("read the audit log: %w", err)
	}
	migration := Migration{Tokens: len(old)}
	for _, token := range old {
		if revoked[token.ID] && token.Revoked.IsZero() {
			if _, err := t.Revoke(ctx, token.ID); err != nil {
				return migration, err
			}
			migration.Revoked = append(migration.Revoked, token.ID)
		}
		// This comes last, since it marks the token as migrated.
		if err := t.setMaker(ctx, token.ID, cmp.Or(makers[token.ID], MadeByUnknown)); err != nil {
			return migration, err
		}
	}
	return migration, nil
}
