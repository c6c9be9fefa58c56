//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// openTokens sees that the operator of a farm which requires tokens has an admin's, and knows whose the others may be.
func (o *serveOptions) openTokens(ctx context.Context, b *bus.Bus) (*access.Tokens, error) {
	tokens, err := access.OpenTokens(ctx, b)
	if err != nil {
		return nil, err
	}
	migration, err := tokens.Migrate(ctx, o.audit)
	if err != nil {
		return nil, err
	}
	if len(migration.Revoked) > 0 {
		o.log.Warn("NATS had lost revocations; they were restored from the audit log", "tokens", migration.Revoked)
	}
	// Nothing is known against tokens of unknown origin, so they are named only on a first start.
	first := migration.Tokens > 0
	if o.auth {
		hadOperator, err := tokens.HasOperator(ctx)
		if err == nil {
			err = o.giveOperatorToken(ctx, tokens)
		}
		if err != nil {
			return nil, err
		}
		first = first || !hadOperator
	}
	if !o.auth && !first {
		return tokens, nil
	}
	byOrigin, err := tokens.ByOrigin(ctx)
	o.warnOfTokens("were made without authentication, or by a token that was", byOrigin[access.MadeWithoutToken])
	if first {
		o.warnOfTokens("are from release 0.1.0, which did not record their origin", byOrigin[access.MadeByUnknown])
	}
	return tokens, err
}

func (o *serveOptions) giveOperatorToken(ctx context.Context, tokens *access.Tokens) error {
	if o.adminToken != "" {
		if err := tokens.Seed(ctx, o.adminToken); err != nil {
			return fmt.Errorf("%s: %w", adminTokenVariable, err)
		}
	}
	path := filepath.Join(o.state, "admin-token")
	if written, err := os.ReadFile(path); err == nil {
		if err := tokens.Vouch(ctx, strings.TrimSpace(string(written))); err != nil {
			return err
		}
	}
	if has, err := tokens.HasOperator(ctx); has || err != nil {
		return err
	}
	// The file comes first, or a crash could leave an admin's token that nobody has.
	secret := access.NewSecret()
	if err := atomicfile.WriteBytes(path, 0o600, []byte(secret+"\n")); err != nil {
		return err
	}
	if err := tokens.Seed(ctx, secret); err != nil {
		return err
	}
	o.log.Warn("tokens are required, so an admin's was made; take it from this file, and then remove the file",
		"file", path)
	return nil
}

func (o *serveOptions) warnOfTokens(why string, tokens []access.Token) {
	var names []string
	for _, token := range tokens {
		names = append(names, fmt.Sprintf("%s (%s, as %s)", token.ID, token.User, token.Role))
	}
	if len(names) > 0 {
		o.log.Warn("these tokens "+why+"; end any that you do not know with `rollfarm token revoke ID`",
			"tokens", strings.Join(names, ", "))
	}
}
