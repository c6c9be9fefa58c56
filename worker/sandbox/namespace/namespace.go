// Package namespace isolates with Linux namespaces, seccomp and cgroups. Its
// snapshot is a template process that holds the image and a warm Python.
package namespace

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/ready"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/trial"
)

const name = "namespace"

// Runtime is the namespace sandbox.Runtime.
type Runtime struct {
	host   *host.Host
	probed sync.Once
	health sandbox.Health

	ids host.IDMap
	// templates is the cgroup of every template and guest agent.
	templates *host.Group
	// noDisks says why sandboxes cannot have scratch disks.
	noDisks error
	// usesFolders says that they then keep their files in folders of the host's, and not in memory.
	usesFolders bool
}

// New returns the runtime. It starts nothing yet.
func New(h *host.Host) *Runtime { return &Runtime{host: h} }

// Probe implements sandbox.Runtime.
func (r *Runtime) Probe(ctx context.Context) sandbox.Health {
	r.probed.Do(func() {
		r.health = sandbox.Health{Runtime: name, Isolation: tasks.IsolationNamespace}
		if guest, err := r.host.Guest(); err != nil {
			r.health.Problem, r.health.Fix = err.Error(), "make build"
		} else if err := r.try(ctx, guest.Digest); err != nil {
			r.health.Problem, r.health.Fix = "a trial sandbox failed: "+err.Error(), fix()
		} else {
			r.health.Notes = r.notes()
		}
	})
	return r.health
}

func (r *Runtime) try(ctx context.Context, guestDigest string) (err error) {
	r.ids, r.noDisks = host.SandboxIDs(), checkDisks()
	r.usesFolders = r.noDisks != nil && !tmpfsHoldsOverlayMarks() && canBeUpperLayer(r.host.RunDir)
	if r.templates, err = r.host.Cgroups().NewGroup(host.GroupLimits{}); err != nil {
		return err
	}
	// Moving a process between two cgroups takes leave to write their common parent.
	if err := r.delegate(r.host.Cgroups().Unified, "cgroup.procs"); err != nil {
		return err
	}
	digest := cache.Digest(name, guestDigest, r.ids, r.noDisks == nil, r.usesFolders, standing())
	return trial.Once(ctx, r.host.Cache, digest, func(string) error {
		return trial.Fork(ctx, r.snapshot, sandbox.ForkOptions{Light: true})
	})
}

// delegate gives a cgroup's folder or file to the sandboxes' root.
func (r *Runtime) delegate(cgroup, file string) error {
	if cgroup == "" || r.ids.UIDs[0].HostID == os.Geteuid() {
		return nil
	}
	return os.Chown(cgroup+"/"+file, r.ids.UIDs[0].HostID, -1)
}

func (r *Runtime) notes() []string {
	var notes []string
	cgroups := r.host.Cgroups()
	if !cgroups.Controls("memory") || !cgroups.Controls("pids") {
		notes = append(notes, "without cgroups of its own, limits.memory and limits.processes are checked only every 50 ms; `systemd-run --user --scope -p Delegate=yes rollfarm …` gives it some")
	}
	if !cgroups.Controls("cpu") {
		notes = append(notes, "limits.cpus is not enforced, for want of the cpu cgroup controller")
	}
	if r.usesFolders {
		notes = append(notes, "sandboxes keep their files in folders of the host's, so limits.disk is checked only "+
			"every 50 ms and limits.disk_rate does not apply: "+r.noDisks.Error())
	} else if r.noDisks != nil {
		notes = append(notes, "sandboxes keep their files in memory, so those may count toward limits.memory and limits.disk_rate does not apply: "+r.noDisks.Error())
	} else if !cgroups.Controls("io") {
		notes = append(notes, "limits.disk_rate is not enforced, for want of the io cgroup controller")
	}
	if r.filesInMemory() && !tmpfsHoldsOverlayMarks() {
		notes = append(notes, "before Linux 6.6, such a sandbox cannot remove or replace a folder of its image "+
			"(an I/O error), which can fail a right solution; move ROLLFARM_HOME to a local disk")
	}
	if r.ids.Single() {
		notes = append(notes, "root is the only user in a sandbox; for more, install uidmap and give this user a range in /etc/subuid and /etc/subgid")
	}
	return notes
}

func (r *Runtime) filesInMemory() bool { return r.noDisks != nil && !r.usesFolders }

// Snapshot implements sandbox.Runtime.
func (r *Runtime) Snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	if err := r.Probe(ctx).Err(); err != nil {
		return nil, err
	}
	go r.kernelTracer() // it loads while the template starts
	s, err := r.snapshot(ctx, spec)
	if err != nil {
		return nil, err
	}
	return ready.KeepKinds(s, func(options sandbox.ForkOptions) (sandbox.ForkOptions, bool) {
		return sandbox.ForkOptions{Light: options.Light, Live: options.Live}, !options.Bare || !r.canBeBare()
	}), nil
}

func (r *Runtime) snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	guest, err := r.host.Guest()
	if err != nil {
		return nil, err
	}
	tree, err := r.host.Tree(ctx, r.ids, spec.Root.Digest(), spec.Root.WriteTar)
	if err != nil {
		return nil, err
	}
	s := &snapshot{runtime: r, spec: spec, tree: tree}
	if s.template, err = startTemplate(ctx, s); err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	s.info = s.template.info
	s.info.Runtime, s.info.Digest = name, "sha256:"+remote.Digest(name, spec, guest.Digest)
	s.info.SingleUser, s.info.FilesInMemory = r.ids.Single(), r.filesInMemory()
	if s.info.SingleUser && s.info.UID+s.info.GID != 0 {
		return nil, errors.Join(&sandbox.BuildError{
			Reason: "the environment's user is not root, and this host gives a sandbox no other; see `rollfarm doctor`",
		}, s.Close())
	}
	return s, nil
}
