package live

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

// Files are reached through a shell that runs as the user, so the sandbox's own kernel says what is allowed.

// scriptTime bounds a script, whose tools the agent may have replaced. Waiting for a client does not count.
var scriptTime = 5 * time.Minute

const (
	maxEntries = 10_000
	// tools finds the usual ones, whatever the environment's PATH.
	tools = `PATH=/usr/bin:/bin:$PATH; `
)

// The codes with which the scripts say what is wrong.
const (
	codeNotFound = 70 + iota
	codeIsDirectory
	codeNotDirectory
	codeDenied
	codeTooLarge
	codeIrregular
	codeCannotRun = 126
)

// fileTools sets p to the path. climb sets d to the nearest folder of $1 that exists, which must be open to the user.
const fileTools = tools + `p=$1
climb() { d=$1; until [ -e "$d/" ] || [ -e "$d" ]; do d=${d%/*}; done; d=${d:-/}; [ -d "$d" ] || exit 72; [ -x "$d" ] || exit 73; }
exists() { [ -e "$p" ] || { climb "$p"; exit 70; }; }
listable() { exists; [ -d "$p" ] || exit 72; [ -r "$p" ] && [ -x "$p" ] || exit 73; }
writable() { climb "$1"; [ -w "$d" ] || exit 73; [ -d "$1/" ] || mkdir -p "$1" || exit; }
`

const readScript = fileTools + `exists; [ -d "$p" ] && exit 71; [ -r "$p" ] || exit 73; [ -f "$p" ] || exit 75
if [ "$4" ]; then tail -c "+$3" "$p" | head -c "$4"; exit; fi
[ $(wc -c < "$p") -le "$2" ] || exit 74
exec cat "$p"`

const writeScript = fileTools + `if [ -d "$p" ]; then exit 71
elif [ -e "$p" ]; then [ -w "$p" ] || exit 73; [ -f "$p" ] || exit 75
else writable "${p%/*}"; fi
cat > "$p" && { [ -z "$2" ] || chmod "$2" "$p"; }`

const listScript = fileTools + `listable; cd "$p" || exit 73; n=0
for name in * .[!.]* ..?*; do
	if [ -L "$name" ]; then t=l; elif [ -d "$name" ]; then t=d; elif [ -f "$name" ]; then t=f; elif [ -e "$name" ]; then t=o; else continue; fi
	printf '%s%s\0' $t "$name"
	[ $((n += 1)) -le "$2" ] || break
done`

func shell(user, script string, args ...string) process.Command {
	return process.Command{Argv: append([]string{"/bin/sh", "-c", script, "sh"}, args...), User: user, Dir: "/", WallTime: scriptTime}
}

// failure explains the end of a script that did not do its work.
func failure(exit process.Exit, name string, stderr *excerpt.Writer) error {
	said := strings.TrimSpace(encode([]byte(stderr.String()), ""))
	switch exit.Code {
	case codeNotFound:
		return livewire.FileNotFound.Errorf("%s does not exist", name)
	case codeIsDirectory:
		return livewire.IsADirectory.Errorf("%s is a directory", name)
	case codeNotDirectory:
		return livewire.NotADirectory.Errorf("%s is not a directory, or lies below a file", name)
	case codeDenied:
		return livewire.PermissionDenied.Errorf("permission denied for %s; change its mode, or name another user", name)
	case codeTooLarge:
		return livewire.TooLarge.Errorf("%s is larger than the limit", name)
	case codeIrregular:
		return livewire.FileError.Errorf("%s is not a regular file; use a command on it", name)
	case codeCannotRun:
		return livewire.Invalid.Errorf("%s", cmp.Or(strings.TrimPrefix(said, "rollfarm: "), "the sandbox cannot run a shell"))
	}
	return livewire.FileError.Errorf("could not use %s (%s, code %d): %s", name, exit.Status, exit.Code, said)
}

// path is the request's, made absolute. It is not cleaned, since ".." may follow a link.
func (c *call) path() (string, error) {
	query := c.URL.Query()
	name := query.Get("path")
	if name == "" || len(name) > 4096 || strings.ContainsRune(name+query.Get("user"), 0) {
		return "", livewire.Invalid.Errorf("give a path of up to 4096 bytes, with no NUL character, as ?path=")
	} else if !path.IsAbs(name) {
		name = strings.TrimSuffix(c.live.Info().Workdir, "/") + "/" + name
	}
	return name, nil
}

// onPath runs a script on the request's path, as its user. Adjust may give the command its streams.
func (c *call) onPath(ctx context.Context, adjust func(*process.Command), script string, args ...string) error {
	name, err := c.path()
	if err != nil {
		return err
	}
	stderr := excerpt.New(1000)
	command := shell(c.URL.Query().Get("user"), script, append([]string{name}, args...)...)
	command.Stderr = stderr
	adjust(&command)
	exit, err := c.run(ctx, command)
	if exit.Status == process.OutputLimit {
		exit.Code = codeTooLarge
	}
	if err == nil && (exit.Code != 0 || exit.Status != process.Exited) {
		err = failure(exit, name, stderr)
	}
	return err
}

// download writes an answer that has no end of its own to say that it is whole.
type download struct {
	w     http.ResponseWriter
	begun bool
}

// Write fails only when the client has gone, which ends the call anyway.
func (d *download) Write(data []byte) (int, error) {
	d.begun = true
	_, _ = d.w.Write(data)
	return len(data), nil
}

func (d *download) end(err error) error {
	if err != nil && d.begun {
		panic(http.ErrAbortHandler)
	}
	return err
}

// keeper notes its writer's first failure, which a command must not see.
type keeper struct {
	to  io.Writer
	err error
}

func (k *keeper) Write(data []byte) (int, error) {
	if k.err == nil {
		_, k.err = k.to.Write(data)
	}
	return len(data), nil
}

// readFile fetches it all first. A client takes an answer that breaks off for the farm's fault, and the agent can make a read fail halfway.
func readFile(c *call) error {
	limit, errLimit := c.number("limit", livewire.MaxFile)
	offset, errOffset := c.number("offset", 0)
	length, errLength := c.number("length", livewire.MaxFile)
	if err := cmp.Or(errLimit, errOffset, errLength); err != nil {
		return err
	}
	limit, part := min(limit, livewire.MaxFile), ""
	if query := c.URL.Query(); query.Has("offset") || query.Has("length") {
		limit = min(length, limit)
		part = fmt.Sprint(limit)
	}
	spool := c.spool()
	kept := &keeper{to: spool}
	err := c.onPath(c.ctx, func(command *process.Command) {
		command.Stdout, command.Output = kept, max(limit, 4096)
	}, readScript, fmt.Sprint(limit), fmt.Sprint(offset+1), part)
	if err = cmp.Or(err, kept.err); err != nil {
		return err
	}
	out := &download{w: c.w}
	c.w.Header().Set("Content-Type", "application/octet-stream")
	_, err = io.Copy(out, spool.Open())
	return out.end(err)
}

var modePattern = regexp.MustCompile(`^([0-7]{3,4})?$`)

// upload ends a command whose input breaks off, which the command would take for its end.
type upload struct {
	io.Reader
	abort func()
	// waiting says that it is the client's turn.
	waiting atomic.Bool
}

func (u *upload) Read(data []byte) (int, error) {
	u.waiting.Store(true)
	defer u.waiting.Store(false)
	n, err := u.Reader.Read(data)
	if err != nil && err != io.EOF {
		u.abort()
	}
	return n, err
}

func writeFile(c *call) error {
	mode := c.URL.Query().Get("mode")
	if !modePattern.MatchString(mode) {
		return livewire.Invalid.Errorf("mode is %.40q; write it in octal, like 755", mode)
	}
	ctx, abort := context.WithCancel(c.ctx)
	defer abort()
	in := &upload{Reader: c.body, abort: abort}
	err := c.onPath(ctx, func(command *process.Command) { command.Stdin, command.Paused = in, in.waiting.Load }, writeScript, mode)
	if err != nil {
		return err
	}
	return c.done()
}

var entryTypes = map[byte]string{'f': "file", 'd': "directory", 'l': "link"}

func listDirectory(c *call) error {
	var stdout bytes.Buffer
	err := c.onPath(c.ctx, func(command *process.Command) { command.Stdout, command.Output = &stdout, 4<<20 }, listScript, fmt.Sprint(maxEntries))
	if err != nil {
		return err
	}
	list := livewire.Directory{Entries: []livewire.DirectoryEntry{}}
	for entry := range bytes.SplitSeq(stdout.Bytes(), []byte{0}) {
		if len(entry) < 2 {
			continue
		} else if list.Truncated = len(list.Entries) == maxEntries; list.Truncated {
			break
		}
		list.Entries = append(list.Entries, livewire.DirectoryEntry{Name: encode(entry[1:], ""), Type: cmp.Or(entryTypes[entry[0]], "other")})
	}
	slices.SortFunc(list.Entries, func(a, b livewire.DirectoryEntry) int { return strings.Compare(a.Name, b.Name) })
	return c.reply(http.StatusOK, list)
}
