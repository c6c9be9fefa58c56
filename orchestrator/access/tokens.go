package access

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const (
	recordVersion = 1
	secretPrefix  = "rf_"
	idDigits      = 16
	minSeed       = 16
)

var (
	// ErrUnknown, ErrRevoked and ErrExpired say why a token does not log in.
	ErrUnknown = errors.New("this farm does not know the token")
	ErrRevoked = errors.New("the token has been revoked")
	ErrExpired = errors.New("the token has expired")
	// ErrInvalid marks a token that cannot be made as it was asked for.
	ErrInvalid = errors.New("cannot make the token")

	// A user's name is also that of a folder.
	userPattern   = regexp.MustCompile(`^[A-Za-z0-9][\w.@-]{0,63}$`)
	secretPattern = regexp.MustCompile(secretPrefix + `[A-Z2-7]{26,}`)
	idPattern     = regexp.MustCompile(fmt.Sprintf(`^[0-9a-f]{%d}$`, idDigits))
)

// Token describes one, and is no secret.
type Token struct {
	ID   string `json:"id"`
	User string `json:"user"`
	Role Role   `json:"role"`
	// Quota bounds the user's concurrent sandboxes; zero means no bound.
	Quota   int       `json:"quota,omitempty"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires,omitzero" required:"false"`
	Revoked time.Time `json:"revoked,omitzero" required:"false"`
	MadeBy  string    `json:"made_by,omitempty" doc:"The id of the token that made it, or server, no_token or unknown."`
}

// Check returns ErrRevoked or ErrExpired if the token no longer works.
func (t Token) Check() error {
	switch {
	case !t.Revoked.IsZero():
		return ErrRevoked
	case !t.Expires.IsZero() && !time.Now().Before(t.Expires):
		return ErrExpired
	}
	return nil
}

// IsID reports whether text has the form of a token's id, and so is not a secret given in its place.
func IsID(text string) bool { return idPattern.MatchString(text) }

type record struct {
	Version int `json:"version"`
	Token
	// A fast hash will do for 130 random bits.
	Hash string `json:"sha256"`
}

func hash(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

type entry struct {
	record
	// alive ends when the token is revoked.
	alive  context.Context
	revoke context.CancelFunc
}

// Tokens are a farm's, of which each server keeps a copy in memory. It is safe for concurrent use.
type Tokens struct {
	table bus.Table[record]

	mu   sync.RWMutex
	byID map[string]entry
}

// OpenTokens reads the tokens, and follows their changes until ctx ends.
func OpenTokens(ctx context.Context, b *bus.Bus) (*Tokens, error) {
	t := &Tokens{table: bus.NewDurableTable[record](b, "tokens"), byID: map[string]entry{}}
	if err := t.table.Watch(ctx, func(_ string, r record, _ bus.Revision) { t.learn(r) }); err != nil {
		return nil, fmt.Errorf("read the tokens: %w", err)
	}
	return t, nil
}

// learn takes records in any order, since the only change that a login sees is revocation, and that is final.
func (t *Tokens) learn(r record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, known := t.byID[r.ID]
	if !known {
		e.alive, e.revoke = context.WithCancel(context.Background())
	}
	if e.Revoked.IsZero() {
		e.record = r
		t.byID[r.ID] = e
	}
	// A later format may hold a restriction that this program would miss.
	if !r.Revoked.IsZero() || r.Version != recordVersion {
		e.revoke()
	}
}

// NewSecret returns one that no token has yet.
func NewSecret() string { return secretPrefix + rand.Text() }

// Create makes a token with the user, role, quota, expiry and maker of wanted. Its secret is kept nowhere.
func (t *Tokens) Create(ctx context.Context, wanted Token) (token Token, secret string, err error) {
	secret = NewSecret()
	token, err = t.add(ctx, wanted, secret)
	return token, secret, err
}

// Seed makes secret a token of the user "admin", unless it is known. One that was revoked stays so.
func (t *Tokens) Seed(ctx context.Context, secret string) error {
	secret = strings.TrimSpace(secret)
	if len(secret) < minSeed || strings.ContainsFunc(secret, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return fmt.Errorf("%w: it must be one word of %d or more printable ASCII characters, such as `openssl rand -hex 24` prints", ErrInvalid, minSeed)
	}
	_, err := t.add(ctx, Token{User: "admin", Role: Admin, MadeBy: MadeByServer}, secret)
	if errors.Is(err, bus.ErrConflict) {
		return t.Vouch(ctx, secret)
	}
	return err
}

func (t *Tokens) add(ctx context.Context, token Token, secret string) (Token, error) {
	switch {
	case !userPattern.MatchString(token.User):
		return token, fmt.Errorf("%w: a user's name starts with a letter or digit, and has up to 64 of those and . _ @ -", ErrInvalid)
	case !slices.Contains(Roles, token.Role):
		return token, fmt.Errorf("%w: the role must be viewer, user, worker or admin", ErrInvalid)
	case token.Quota < 0:
		return token, fmt.Errorf("%w: the quota cannot be negative", ErrInvalid)
	case token.Quota > 0 && !(Principal{Role: token.Role}).May(User):
		return token, fmt.Errorf("%w: a %s submits no jobs, so leave out the quota", ErrInvalid, token.Role)
	case token.Check() != nil:
		return token, fmt.Errorf("%w: its expiry has passed", ErrInvalid)
	}
	r := record{recordVersion, token, hash(secret)}
	r.ID, r.Created = r.Hash[:idDigits], time.Now().UTC()
	if _, err := t.table.Swap(ctx, r.ID, r, 0); err != nil {
		return token, err
	}
	t.learn(r)
	return r.Token, nil
}

// Revoke ends a token on every server. If there is none, the error wraps fs.ErrNotExist.
func (t *Tokens) Revoke(ctx context.Context, id string) (Token, error) {
	r, err := t.table.Update(ctx, id, func(r *record) error {
		if r.Revoked.IsZero() {
			r.Revoked = time.Now().UTC()
		}
		return nil
	})
	if err == nil {
		t.learn(r)
	}
	return r.Token, err
}

// List returns every token that was ever made, the oldest first.
func (t *Tokens) List(ctx context.Context) ([]Token, error) {
	byID := map[string]Token{} // one that is revoked meanwhile comes twice
	err := t.table.Each(ctx, func(id string, r record, _ bus.Revision) { byID[id] = r.Token })
	all := make([]Token, 0, len(byID))
	for _, token := range byID {
		all = append(all, token)
	}
	slices.SortFunc(all, func(a, b Token) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return all, err
}

// Refresh looks for a token that another server may have made just now. It costs a round trip.
func (t *Tokens) Refresh(ctx context.Context, secret string) error {
	r, _, err := t.table.Get(ctx, hash(secret)[:idDigits])
	if err == nil {
		t.learn(r)
	} else if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Login checks a secret from memory. The context that it returns carries the Principal, and ends
// when the token does, with that as its cause. Unless there is an error, the caller calls release.
// With ErrRevoked and ErrExpired, the context still says whose token it was, but grants no role.
func (t *Tokens) Login(ctx context.Context, secret string) (_ context.Context, release func(), err error) {
	sum := hash(secret)
	t.mu.RLock()
	e := t.byID[sum[:idDigits]]
	t.mu.RUnlock()
	if subtle.ConstantTimeCompare([]byte(e.Hash), []byte(sum)) != 1 || e.Version != recordVersion {
		return ctx, nil, ErrUnknown
	}
	if err := e.Check(); err != nil {
		return With(ctx, Principal{User: e.User, TokenID: e.ID}), nil, err
	}
	ctx, cancel := context.WithCancelCause(With(ctx, Principal{User: e.User, Role: e.Role, TokenID: e.ID, Quota: e.Quota}))
	stopRevoking := context.AfterFunc(e.alive, func() { cancel(ErrRevoked) })
	stopExpiring := func() bool { return false }
	if !e.Expires.IsZero() {
		stopExpiring = time.AfterFunc(time.Until(e.Expires), func() { cancel(ErrExpired) }).Stop
	}
	return ctx, func() {
		stopRevoking()
		stopExpiring()
		cancel(nil)
	}, nil
}
