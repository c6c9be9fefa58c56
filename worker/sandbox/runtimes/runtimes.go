// Package runtimes lists the sandbox runtimes and picks one for a job.
package runtimes

import (
	"context"
	"fmt"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/firecracker"
	"github.com/rollfarm/rollfarm/worker/sandbox/gvisor"
	"github.com/rollfarm/rollfarm/worker/sandbox/namespace"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
)

// Auto asks Choose to pick.
const Auto = "auto"

// Named is a runtime and what is known of it without a probe.
type Named struct {
	sandbox.Runtime
	Name      string
	Isolation tasks.Isolation
}

// All returns every runtime, the strongest first.
func All(h *host.Host, linux kernel.Source) []Named {
	return []Named{
		{firecracker.New(h, linux), "firecracker", tasks.IsolationMicroVM},
		{qemu.New(h, linux), "qemu", tasks.IsolationMicroVM},
		{gvisor.New(h), "gvisor", tasks.IsolationGVisor},
		{namespace.New(h), "namespace", tasks.IsolationNamespace},
	}
}

// Wish is what the job and the user ask of a runtime.
type Wish struct {
	Name           string
	Floor          tasks.Isolation
	AllowEmulation bool
}

// WishError is a wish that no host could grant.
type WishError struct{ error }

// Choose returns the named runtime, or else the strongest that runs at hardware
// speed. Emulation is picked only when nothing else meets the floor, and only with leave.
func Choose(ctx context.Context, all []Named, wish Wish) (Named, error) {
	if wish.Name != Auto {
		return byName(ctx, all, wish)
	}
	var emulated *Named
	var reasons []string
	for _, runtime := range all {
		if !runtime.Isolation.Satisfies(wish.Floor) {
			continue
		}
		switch health := runtime.Probe(ctx); {
		case health.Problem != "":
			reasons = append(reasons, runtime.Name+": "+health.Problem)
		case !health.Emulated:
			return runtime, nil
		case emulated == nil:
			emulated = &runtime
			reasons = append(reasons, runtime.Name+": works only by emulation; pass --allow-emulation to accept that")
		}
	}
	if emulated != nil && wish.AllowEmulation {
		return *emulated, nil
	}
	return Named{}, fmt.Errorf("no runtime here gives %s isolation or better:\n  %s\n`rollfarm doctor` says how to mend each",
		wish.Floor, strings.Join(reasons, "\n  "))
}

// Working is a runtime that passed its probe.
type Working struct {
	Named
	Health sandbox.Health
}

// Offer returns the named runtime, or else all that work and are allowed, in the order that Choose prefers them.
func Offer(ctx context.Context, all []Named, name string, allowEmulation bool) ([]Working, error) {
	if name != Auto {
		runtime, err := byName(ctx, all, Wish{Name: name})
		if err != nil {
			return nil, err
		}
		return []Working{{runtime, runtime.Probe(ctx)}}, nil
	}
	var fast, emulated []Working
	var reasons []string
	for _, runtime := range all {
		switch health := runtime.Probe(ctx); {
		case health.Problem != "":
			reasons = append(reasons, runtime.Name+": "+health.Problem)
		case !health.Emulated:
			fast = append(fast, Working{runtime, health})
		case allowEmulation:
			emulated = append(emulated, Working{runtime, health})
		default:
			reasons = append(reasons, runtime.Name+": works only by emulation; pass --allow-emulation to accept that")
		}
	}
	if len(fast)+len(emulated) == 0 {
		return nil, fmt.Errorf("no runtime works here:\n  %s\n`rollfarm doctor` says how to mend each", strings.Join(reasons, "\n  "))
	}
	return append(fast, emulated...), nil
}

func byName(ctx context.Context, all []Named, wish Wish) (Named, error) {
	names := []string{Auto}
	for _, runtime := range all {
		names = append(names, runtime.Name)
		if runtime.Name != wish.Name {
			continue
		}
		if !runtime.Isolation.Satisfies(wish.Floor) {
			return Named{}, WishError{fmt.Errorf("the job needs %s isolation, and --runtime %s gives less; name a stronger runtime, or lower environment.isolation", wish.Floor, wish.Name)}
		}
		return runtime, runtime.Probe(ctx).Err()
	}
	return Named{}, WishError{fmt.Errorf("--runtime %q is not one of %s", wish.Name, strings.Join(names, ", "))}
}
