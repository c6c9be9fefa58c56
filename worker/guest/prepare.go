package guest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"unsafe"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// prepare does all the work that forks should not have to repeat.
func (a *agent) prepare(env wire.Environment) (wire.Ready, error) {
	if err := a.adopt(env); err != nil {
		return wire.Ready{}, err
	}
	if err := a.confine.limit(env); err != nil {
		return wire.Ready{}, fmt.Errorf("set limits: %w", err)
	}
	var err error
	a.plain.starter.do(func() { a.python, err = spawnPython(a.tracer, a.environ(a.user, nil), a.env, nil) })
	return a.ready(), err
}

func (a *agent) ready() wire.Ready {
	return wire.Ready{Python: a.python != nil, Workdir: a.env.Workdir, UID: a.user.uid, GID: a.user.gid}
}

// adopt finds the environment's user and makes its workdir.
func (a *agent) adopt(env wire.Environment) (err error) {
	if a.user, err = lookUpAccount(env.User); err != nil {
		return environmentError{err}
	}
	if env.Workdir, err = securejoin.SecureJoin("/", env.Workdir); err == nil {
		err = makeDirs(a.plain.root, relative(env.Workdir), a.user.uid, a.user.gid)
	}
	if err != nil {
		return environmentError{fmt.Errorf("make the workdir: %w", err)}
	}
	a.env = env
	// Container engines supply this file, so images come without it.
	if hosts, _ := readSmall("/etc/hosts"); !bytes.Contains(hosts, []byte("localhost")) {
		_ = os.MkdirAll("/etc", 0o755)
		_ = os.WriteFile("/etc/hosts", append([]byte("127.0.0.1 localhost\n::1 localhost\n"), hosts...), 0o644)
	}
	return nil
}

// assumeIdentity makes a restored kernel differ from its siblings.
func assumeIdentity(identity wire.Identity) error {
	now := unix.NsecToTimespec(identity.UnixNano)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	random, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	defer closeAll(random)
	pool := binary.NativeEndian.AppendUint32(nil, uint32(8*len(identity.Entropy)))
	pool = binary.NativeEndian.AppendUint32(pool, uint32(len(identity.Entropy)))
	pool = append(pool, identity.Entropy...)
	// Adding entropy alone would take effect only at the next reseed, a minute later.
	for _, request := range []uintptr{unix.RNDADDENTROPY, unix.RNDRESEEDCRNG} {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(random), request, uintptr(unsafe.Pointer(&pool[0]))); errno != 0 {
			return fmt.Errorf("reseed the kernel: %w", errno)
		}
	}
	return nil
}
