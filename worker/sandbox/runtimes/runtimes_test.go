package runtimes_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// diagnosed stands for a host that this machine is not.
type diagnosed struct {
	sandbox.Runtime
	health sandbox.Health
}

func (d diagnosed) Probe(context.Context) sandbox.Health { return d.health }

func TestChoose(t *testing.T) {
	works, broken, emulated := sandbox.Health{}, sandbox.Health{Problem: "no KVM"}, sandbox.Health{Emulated: true}
	const vm, ns = tasks.IsolationMicroVM, tasks.IsolationNamespace
	for _, c := range []struct {
		firecracker, qemu sandbox.Health
		wish              runtimes.Wish
		want              string
	}{
		{works, works, runtimes.Wish{Name: "auto", Floor: ns}, "firecracker"},
		{broken, works, runtimes.Wish{Name: "auto", Floor: vm}, "qemu"},
		{broken, emulated, runtimes.Wish{Name: "auto", Floor: ns, AllowEmulation: true}, "namespace"},
		{broken, emulated, runtimes.Wish{Name: "auto", Floor: vm, AllowEmulation: true}, "qemu"},
		{broken, emulated, runtimes.Wish{Name: "auto", Floor: vm}, "--allow-emulation"},
		{broken, emulated, runtimes.Wish{Name: "qemu", Floor: vm}, "qemu"},
		{broken, works, runtimes.Wish{Name: "firecracker", Floor: vm}, "no KVM"},
		{works, works, runtimes.Wish{Name: "namespace", Floor: vm}, "needs microvm isolation"},
		{works, works, runtimes.Wish{Name: "docker"}, "not one of auto, firecracker"},
	} {
		chosen, err := runtimes.Choose(t.Context(), []runtimes.Named{
			{Runtime: diagnosed{health: c.firecracker}, Name: "firecracker", Isolation: vm},
			{Runtime: diagnosed{health: c.qemu}, Name: "qemu", Isolation: vm},
			{Runtime: diagnosed{health: works}, Name: "namespace", Isolation: ns},
		}, c.wish)
		refusal := strings.ContainsAny(c.want, " -")
		if refusal != (err != nil) || refusal && !strings.Contains(err.Error(), c.want) || !refusal && chosen.Name != c.want {
			t.Errorf("%+v: got %q, %v; want %s", c.wish, chosen.Name, err, c.want)
		}
	}
}

func TestOffer(t *testing.T) {
	all := []runtimes.Named{
		{Runtime: diagnosed{health: sandbox.Health{Problem: "no KVM"}}, Name: "firecracker"},
		{Runtime: diagnosed{health: sandbox.Health{Emulated: true}}, Name: "qemu"},
		{Runtime: diagnosed{}, Name: "gvisor"},
		{Runtime: diagnosed{}, Name: "namespace"},
	}
	for _, c := range []struct {
		all            []runtimes.Named
		name           string
		allowEmulation bool
		want           string
	}{
		{all, "auto", false, "[gvisor namespace]"},
		{all, "auto", true, "[gvisor namespace qemu]"},
		{all, "qemu", false, "[qemu]"},
		{all, "firecracker", false, "no KVM"},
		{all[:2], "auto", false, "--allow-emulation"},
	} {
		offered, err := runtimes.Offer(t.Context(), c.all, c.name, c.allowEmulation)
		var names []string
		for _, runtime := range offered {
			names = append(names, runtime.Name)
		}
		if got := fmt.Sprint(names, err); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
