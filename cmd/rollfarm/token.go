package main

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/api"
)

func newTokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Make, list and revoke a farm's tokens",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return usagef("token takes create, list or revoke") },
	}
	cmd.AddCommand(newTokenCreateCommand(), newTokenListCommand(), newTokenRevokeCommand())
	return cmd
}

func newTokenCreateCommand() *cobra.Command {
	var flags remoteFlags
	var request api.TokenRequest
	var expires string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "create USER",
		Short: "Make a token, and print it this once",
		Args:  takes(1, "the name of the token's user"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if request.User = args[0]; !slices.Contains(access.Roles, request.Role) {
				return usagef("--role must be viewer, user, worker or admin, not %q", request.Role)
			}
			if cmd.Flags().Changed("quota") && request.Quota < 1 {
				return usagef("--quota must be at least 1, not %d", request.Quota)
			}
			if cmd.Flags().Changed("expires") {
				if request.ExpiresIn, err = parseLifetime(expires); err != nil {
					return err
				}
			}
			farm, err := flags.connect(cmd)
			if err != nil {
				return err
			}
			// The wait is for a server that answers. The request itself goes once, or it could leave a token that nobody has.
			if err := farm.call(cmd.Context(), http.MethodGet, "/healthz", nil, nil); err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), callTimeout)
			defer cancel()
			var token api.NewToken
			if err := farm.Call(ctx, http.MethodPost, "/v1/tokens", request, &token); err != nil {
				return explain(err)
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), token)
			}
			cmd.PrintErrln(oneLine(fmt.Sprintf("Token %s, for %s as %s. It cannot be shown again.", token.ID, token.User, token.Role)))
			_, err = fmt.Fprintln(cmd.OutOrStdout(), oneLine(token.Secret))
			return err
		},
	}
	cmd.Flags().StringVar((*string)(&request.Role), "role", string(access.User), "give it the `ROLE` viewer, user, worker or admin")
	cmd.Flags().IntVar(&request.Quota, "quota", 0, "let its user run up to `N` sandboxes at once (default: no bound)")
	cmd.Flags().StringVar(&expires, "expires", "", "end it after `TIME`, such as 12h or 90d (default: never)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the token as JSON")
	flags.register(cmd)
	return cmd
}

// parseLifetime returns seconds, rounded up since zero would mean for ever.
func parseLifetime(text string) (int64, error) {
	duration, scale := text, 1.0
	if days, ok := strings.CutSuffix(text, "d"); ok && strings.Trim(days, "0123456789.") == "" {
		duration, scale = days+"h", 24
	}
	lifetime, err := time.ParseDuration(duration)
	if err != nil || lifetime <= 0 {
		return 0, usagef("--expires takes a time such as 30m, 12h or 90d, not %q", text)
	}
	return int64(math.Ceil(lifetime.Seconds() * scale)), nil
}

func newTokenListCommand() *cobra.Command {
	var flags remoteFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List tokens, without their secrets",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.TokenList
			if err := flags.call(cmd, http.MethodGet, "/v1/tokens", &list); err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), list.Tokens)
			}
			rows := [][]string{{"ID", "USER", "ROLE", "STATE", "QUOTA", "CREATED", "EXPIRES", "MADE BY"}}
			states := map[error]string{nil: "active", access.ErrRevoked: "revoked", access.ErrExpired: "expired"}
			for _, token := range list.Tokens {
				quota := "-"
				if token.Quota > 0 {
					quota = strconv.Itoa(token.Quota)
				}
				rows = append(rows, []string{
					token.ID, token.User, string(token.Role), states[token.Check()], quota,
					localTime(token.Created), localTime(token.Expires), token.MadeBy,
				})
			}
			return printCells(cmd.OutOrStdout(), rows)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	flags.register(cmd)
	return cmd
}

func newTokenRevokeCommand() *cobra.Command {
	var flags remoteFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "revoke ID",
		Short: "End a token on every server, and the requests that use it",
		Args:  takes(1, "one token's id"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !access.IsID(args[0]) { // and it may be the secret, so it is not shown
				return usagef("that is not a token's id; `rollfarm token list` shows them")
			}
			var token access.Token
			if err := flags.call(cmd, http.MethodDelete, "/v1/tokens/"+args[0], &token); err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), token)
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), oneLine(fmt.Sprintf("Revoked token %s of %s.", token.ID, token.User)))
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the token as JSON")
	flags.register(cmd)
	return cmd
}
