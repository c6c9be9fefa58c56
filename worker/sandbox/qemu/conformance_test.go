package qemu_test

import (
	"testing"

	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
	"github.com/rollfarm/rollfarm/worker/sandbox/sandboxtest"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestConformance(t *testing.T) { sandboxtest.Run(t, "qemu") }

func TestStuckKernel(t *testing.T) {
	sandboxtest.RunStuckKernel(t, &qemu.New(workertest.Host(t), kernel.Source{}).Runtime)
}
