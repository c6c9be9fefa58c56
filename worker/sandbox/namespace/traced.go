package namespace

import (
	"sync"

	"github.com/rollfarm/rollfarm/worker/sandbox/internal/kerneltrace"
)

// openTracer serves every Runtime, for as long as this program runs.
var openTracer = sync.OnceValues(kerneltrace.Open)

// kernelTracer returns nil where guests must trace with ptrace.
func (r *Runtime) kernelTracer() *kerneltrace.Tracer {
	if r.host.Cgroups().Unified == "" {
		return nil
	}
	tracer, _ := openTracer()
	return tracer
}
