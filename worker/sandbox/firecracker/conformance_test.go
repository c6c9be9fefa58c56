package firecracker_test

import (
	"testing"

	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/firecracker"
	"github.com/rollfarm/rollfarm/worker/sandbox/sandboxtest"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestConformance(t *testing.T) { sandboxtest.Run(t, "firecracker") }

func TestStuckKernel(t *testing.T) {
	sandboxtest.RunStuckKernel(t, &firecracker.New(workertest.Host(t), kernel.Source{}).Runtime)
}
