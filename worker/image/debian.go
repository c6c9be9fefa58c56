package image

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/cache"
)

const defaultSuite = "bookworm"

var defaultPackages = []string{"ca-certificates", "procps", "python-is-python3", "python3", "python3-pip", "python3-pytest"}

// unsatisfiable is how apt speaks of a suite or packages that do not exist or go together.
var unsatisfiable = regexp.MustCompile(`.*(Unable to locate package|has no installation candidate|Couldn't find any package|` +
	`Version '.*' for '.*' was not found|unmet dependencies|Release'?\s+404 ).*`)

func (b *build) debian(suite string, extra []string) (*stage, error) {
	suite = cmp.Or(suite, defaultSuite)
	packages := slices.Concat(defaultPackages, extra)
	slices.Sort(packages)
	args := []string{
		"--variant=apt", "--format=tar", "--include=" + strings.Join(slices.Compact(packages), ","),
		"--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/locale/*", "--dpkgopt=force-unsafe-io",
		// The first two are copies of the host's. The last would make pip refuse to install.
		`--customize-hook=rm -f "$1"/etc/resolv.conf "$1"/etc/hostname "$1"/usr/lib/python3*/EXTERNALLY-MANAGED`,
		"--", suite, "-",
	}
	root, err := b.shared("image-"+cache.Digest(args), func(tar io.Writer) error {
		b.Host.Notice("building a Debian " + suite + " image (first use only; about a minute)")
		mode := "--mode=auto"
		if os.Geteuid() == 0 {
			mode = "--mode=unshare" // so that a kill leaves no mounts
		}
		err := b.Host.Mmdebstrap(b.ctx, tar, append([]string{mode}, args...)...)
		if cause := unsatisfiable.FindString(fmt.Sprint(err)); cause != "" {
			return failf("%s; check `debian` and `packages`\n%v", cause, err)
		}
		return err
	})
	root.flat = true
	return b.newStage(Config{Env: map[string]string{"LANG": "C.UTF-8"}}, root), during("build the Debian image", err)
}
