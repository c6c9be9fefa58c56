package image

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

const defaultSuite = "bookworm"

var defaultPackages = []string{"ca-certificates", "procps", "python-is-python3", "python3", "python3-pip", "python3-pytest"}

func (s *Store) debian(ctx context.Context, suite string, extra []string) (*Image, error) {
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
	return s.cached(ctx, []any{args}, func(tar io.Writer) (Config, error) {
		s.Host.Notice("building a Debian " + suite + " image (first use only; about a minute)")
		mode := "--mode=auto"
		if os.Geteuid() == 0 {
			mode = "--mode=unshare" // so that a kill leaves no mounts
		}
		if err := s.Host.Mmdebstrap(ctx, tar, append([]string{mode}, args...)...); err != nil {
			return Config{}, fmt.Errorf("build the Debian image: %w", err)
		}
		return Config{Env: map[string]string{"LANG": "C.UTF-8"}}, nil
	})
}
