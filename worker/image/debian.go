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

var dpkgOptions = []string{
	"--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/locale/*",
	"--dpkgopt=force-unsafe-io",
}

// installScript installs its arguments. In a root that is only extracted, it first installs what is there.
const installScript = `set -e
export DEBIAN_FRONTEND=noninteractive
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d # so that no service starts
chmod 755 /usr/sbin/policy-rc.d
if [ -d /.debs ]; then
	dpkg --install --force-depends /.debs/base-passwd_*.deb
	dpkg --install --force-depends /.debs/*.deb
	rm -r /.debs
fi
# Some hosts give a sandbox no user but root.
apt='apt-get -q -o Acquire::Retries=3 -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0'
$apt -o APT::Update::Error-Mode=any update
$apt install --yes --no-install-recommends -- "$@"
$apt clean
rm -rf /usr/sbin/policy-rc.d /var/lib/apt/lists/* /usr/lib/python3*/EXTERNALLY-MANAGED`

// debian lets a package's scripts run on the host only if the operator chose it, or every image has it.
func (b *build) debian(suite string, extra []string) (st *stage, err error) {
	suite = cmp.Or(suite, defaultSuite)
	all := sortedSet(defaultPackages, extra)
	var left []string // to be installed in a sandbox
	switch {
	case b.Policy.trusts():
		st, err = b.installOnHost(suite, all)
	case suite == defaultSuite:
		st, err = b.installOnHost(suite, defaultPackages)
		left = slices.DeleteFunc(all, func(name string) bool { return slices.Contains(defaultPackages, name) })
	default:
		st, err = b.extract(suite)
		left = all
	}
	if err == nil && len(left) > 0 {
		argv := append([]string{"/bin/sh", "-c", installScript, "sh"}, left...)
		err = st.run(summarize("install "+strings.Join(left, " ")), command{Argv: argv, Dir: "/"})
		err = cmp.Or(err, st.endSession())
	}
	if cause := unsatisfiable.FindString(fmt.Sprint(err)); cause != "" {
		err = failf("%s; check `debian` and `packages`\n%v", cause, err)
	}
	return st, during("build the Debian image", err)
}

func sortedSet(lists ...[]string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}

func (b *build) installOnHost(suite string, packages []string) (*stage, error) {
	return b.mmdebstrap(suite, slices.Concat(
		[]string{"--variant=apt", "--format=tar", "--include=" + strings.Join(packages, ",")}, dpkgOptions,
		// The first two are copies of the host's. The last would make pip refuse to install.
		[]string{`--customize-hook=rm -f "$1"/etc/resolv.conf "$1"/etc/hostname ` +
			`"$1"/usr/lib/python3*/EXTERNALLY-MANAGED`},
	))
}

// extract unpacks a suite's essential packages and runs none of them. It leaves their files for installScript.
func (b *build) extract(suite string) (*stage, error) {
	return b.mmdebstrap(suite, slices.Concat(
		[]string{"--variant=extract", "--format=tar", "--include=?essential", "--include=apt"}, dpkgOptions,
		[]string{
			`--extract-hook=rm -f "$1"/etc/resolv.conf "$1"/etc/hostname`,
			`--extract-hook=mkdir "$1"/.debs && mv "$1"/var/cache/apt/archives/*.deb "$1"/.debs`,
		},
	))
}

func (b *build) mmdebstrap(suite string, options []string) (*stage, error) {
	args := slices.Concat(options, []string{"--", suite, "-"})
	root, err := b.shared("image-"+cache.Digest(args), func(tar io.Writer) error {
		b.Host.Notice("building a Debian " + suite + " image (first use only; about a minute)")
		mode := "--mode=auto"
		if os.Geteuid() == 0 {
			mode = "--mode=unshare" // so that a kill leaves no mounts
		}
		err := b.Host.Mmdebstrap(b.ctx, tar, append([]string{mode}, args...)...)
		if unsatisfiable.MatchString(fmt.Sprint(err)) {
			return failf("%v", err) // so that the fleet does not try again
		}
		return err
	})
	root.flat = true
	return b.newStage(Config{Env: map[string]string{"LANG": "C.UTF-8"}}, root), err
}
