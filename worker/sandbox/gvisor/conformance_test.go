package gvisor_test

import (
	"testing"

	"github.com/rollfarm/rollfarm/worker/sandbox/sandboxtest"
)

func TestConformance(t *testing.T) { sandboxtest.Run(t, "gvisor") }
