package guest

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// account is who a command runs as.
type account struct {
	uid, gid int
	groups   []int
	home     string
}

// lookUpAccount takes a user as Docker does: a name or uid, then maybe ":group".
func lookUpAccount(spec string) (account, error) {
	if spec == "" || spec == "root" || spec == "0" {
		return account{home: "/root"}, nil
	}
	passwd, _ := readSmall("/etc/passwd")
	group, _ := readSmall("/etc/group")
	found, err := user.GetExecUser(spec, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return account{}, fmt.Errorf("the image has no user %q: %w", spec, err)
	}
	return account{uid: found.Uid, gid: found.Gid, groups: found.Sgids, home: found.Home}, nil
}

// environ returns the variables of a command.
func (a *agent) environ(who account, extra map[string]string) map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": who.home, "PYTHONHASHSEED": "0"}
	maps.Copy(env, a.env.Env)
	maps.Copy(env, extra)
	return env
}

func environList(env map[string]string) []string {
	list := make([]string, 0, len(env))
	for name, value := range env {
		list = append(list, name+"="+value)
	}
	slices.Sort(list)
	return list
}

// readSmall reads a file that a command may have swapped for a pipe or a device.
func readSmall(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	return io.ReadAll(io.LimitReader(f, 4<<20))
}
