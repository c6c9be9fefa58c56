package access

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startFarm returns a function that opens the tokens as one more server does, and the connection to NATS.
func startFarm(t *testing.T) (func() *Tokens, *nats.Conn) {
	t.Helper()
	b, connect := bustest.OpenShared(t)
	return func() *Tokens {
		tokens, err := OpenTokens(t.Context(), b)
		check(t, err)
		return tokens
	}, connect()
}

func TestATokenIsStoredAsAHashAndCheckedFromMemory(t *testing.T) {
	open, conn := startFarm(t)
	token, secret, err := open().Create(t.Context(), Token{User: "ann", Role: User, Quota: 2})
	check(t, err)
	later := open()
	stored, _, err := bus.Table[json.RawMessage](later.table).Get(t.Context(), token.ID)
	if check(t, err); strings.Contains(string(stored), secret[len(secretPrefix):]) {
		t.Errorf("the secret is in %s", stored)
	}
	conn.Close()
	ctx, release, err := later.Login(t.Context(), secret)
	check(t, err)
	defer release()
	if who := From(ctx); who != (Principal{"ann", User, token.ID, 2}) {
		t.Errorf("logged in as %+v", who)
	}
	for _, wrong := range []string{"", token.ID, hash(secret), secret + "A"} {
		if _, _, err := later.Login(t.Context(), wrong); !errors.Is(err, ErrUnknown) {
			t.Errorf("%q gave %v", wrong, err)
		}
	}
}

func TestExpiryEndsRequestsUnderWay(t *testing.T) {
	open, _ := startFarm(t)
	tokens := open()
	wanted := Token{User: "root", Role: Admin, Expires: time.Now().Add(time.Second), MadeBy: MadeByServer}
	_, secret, err := tokens.Create(t.Context(), wanted)
	check(t, err)
	if ctx, release, err := tokens.Login(t.Context(), secret); err == nil { // unless this host took a second to get here
		defer release()
		if <-ctx.Done(); !errors.Is(context.Cause(ctx), ErrExpired) {
			t.Errorf("the request ended with %v", context.Cause(ctx))
		}
	}
	ctx, _, err := tokens.Login(t.Context(), secret)
	if hasAdmin, _ := tokens.HasOperator(t.Context()); !errors.Is(err, ErrExpired) || From(ctx).May(Viewer) || hasAdmin {
		t.Errorf("after its expiry: %v, as %+v; an admin exists: %v", err, From(ctx), hasAdmin)
	}
}

func TestASeededTokenStaysRevoked(t *testing.T) {
	open, _ := startFarm(t)
	tokens, seed := open(), "a-seed-of-enough-length"
	expectAdmin := func(want bool) {
		t.Helper()
		if got, err := tokens.HasOperator(t.Context()); err != nil || got != want {
			t.Fatalf("HasOperator gave %v, %v", got, err)
		}
	}
	if err := tokens.Seed(t.Context(), "short"); !errors.Is(err, ErrInvalid) {
		t.Errorf("a short seed gave %v", err)
	}
	expectAdmin(false)
	check(t, errors.Join(tokens.Seed(t.Context(), seed+"\n"), open().Seed(t.Context(), seed)))
	expectAdmin(true)
	all, err := tokens.List(t.Context())
	if check(t, err); len(all) != 1 {
		t.Fatalf("the tokens are %+v", all)
	}
	_, err = tokens.Revoke(t.Context(), all[0].ID)
	check(t, err)
	restarted := open()
	check(t, restarted.Seed(t.Context(), seed))
	expectAdmin(false)
	// An old copy of the record may arrive late.
	restarted.learn(record{recordVersion, all[0], hash(seed)})
	if _, _, err := restarted.Login(t.Context(), seed); !errors.Is(err, ErrRevoked) {
		t.Errorf("the seed gave %v", err)
	}
	if _, err := tokens.Revoke(t.Context(), "*"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("revoking * gave %v", err)
	}
}

func TestAFloodOfRefusalsIsCountedAndHidesNothingElse(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	const torn, flood = `{"version":1,"ti`, 5000
	check(t, os.WriteFile(path, []byte(torn), 0o600))
	audit, err := OpenAudit(path)
	check(t, err)
	for range flood {
		check(t, audit.Record(Event{Action: "try", Target: strings.Repeat("x\n", 5000), Outcome: Refused, Remote: "192.0.2.1"}))
	}
	check(t, audit.Record(Event{Action: "other", Outcome: Refused, Remote: "192.0.2.2"}))
	check(t, audit.Record(Event{Action: "change", Outcome: Done, Remote: "192.0.2.1"}))
	check(t, audit.Close())

	data, err := os.ReadFile(path)
	check(t, err)
	rest, kept := strings.CutPrefix(string(data), torn+"\n")
	lines, omitted := map[string]int{}, 0
	for line := range strings.Lines(rest) {
		var e Event
		check(t, json.Unmarshal([]byte(line), &e))
		lines[e.Action]++
		omitted += e.Omitted
	}
	if !kept || lines["try"]+omitted != flood || lines["other"] != 1 || lines["change"] != 1 || len(data) > 100<<10 {
		t.Errorf("%d bytes, with the lines %v and %d omitted; the old text is kept: %v", len(data), lines, omitted, kept)
	}
}

func TestALimiterStaysSmallAndStillLimits(t *testing.T) {
	l, allowed := NewLimiter(0.0001, 1), 0
	for i := range 2 * maxKeys {
		if l.Take(fmt.Sprint(i)) == 0 {
			allowed++
		}
	}
	if len(l.keys) != maxKeys || allowed != maxKeys+1 {
		t.Errorf("it has %d keys, and allowed %d events", len(l.keys), allowed)
	}
}
