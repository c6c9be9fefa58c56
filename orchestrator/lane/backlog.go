package lane

import (
	"errors"
	"fmt"
	"sync"
)

// load is what calls hold of a server while they wait.
type load struct{ calls, items, bytes int64 }

// One user may take a quarter of what a server holds.
var userLoad = load{calls: 1024, items: 2 * maxItems, bytes: 3 * MaxBody}

const usersPerServer = 4

func (l load) plus(other load, times int64) load {
	return load{l.calls + times*other.calls, l.items + times*other.items, l.bytes + times*other.bytes}
}

func (l load) over(limit load) bool {
	return l.calls > limit.calls || l.items > limit.items || l.bytes > limit.bytes
}

// backlog turns overload away at once.
type backlog struct {
	mu     sync.Mutex
	all    load
	byUser map[string]load
}

// tab is one call's part of the backlog.
type tab struct {
	backlog *backlog
	user    string
	load    load
}

func (b *backlog) open(user string) (*tab, error) {
	t := &tab{backlog: b, user: user}
	return t, t.add(load{calls: 1})
}

func (t *tab) add(more load) error {
	b := t.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	own, all := b.byUser[t.user].plus(more, 1), b.all.plus(more, 1)
	switch {
	case t.load.bytes+more.bytes > userLoad.bytes:
		return invalid("with their defaults written out, its tasks pass %d GiB; split the call", userLoad.bytes>>30)
	case own.over(userLoad):
		return fmt.Errorf("%w, which takes %d calls, %d items or %d GiB of each user; try again when some have ended", ErrBusy, userLoad.calls, userLoad.items, userLoad.bytes>>30)
	case all.over(load{}.plus(userLoad, usersPerServer)):
		return errors.New("too much is waiting at this server")
	case b.byUser == nil:
		b.byUser = map[string]load{}
	}
	b.byUser[t.user], b.all, t.load = own, all, t.load.plus(more, 1)
	return nil
}

func (t *tab) close() {
	b := t.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	own := b.byUser[t.user].plus(t.load, -1)
	if b.all, b.byUser[t.user], t.load = b.all.plus(t.load, -1), own, (load{}); own.calls == 0 {
		delete(b.byUser, t.user)
	}
}
