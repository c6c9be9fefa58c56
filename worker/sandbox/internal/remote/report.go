package remote

import (
	"bytes"
	"encoding/json"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// Follower is a Machine that may see a command's processes from outside.
type Follower interface {
	// Follow comes before each traced request, and may change it. complete takes the guest's report, or nil.
	Follow(request *wire.Exec) (complete func(*process.Report) *process.Report)
}

// readReport returns nil for a report that is missing or malformed, which costs only the trace.
func readReport(text []byte) *process.Report {
	// Empty objects and strings take far more room here than on the wire.
	const mostObjects, mostValues = 1 << 19, 1 << 21
	if len(text) == 0 || bytes.Count(text, []byte("{")) > mostObjects || bytes.Count(text, []byte(",")) > mostValues {
		return nil
	}
	var report process.Report
	if json.Unmarshal(text, &report) != nil {
		return nil
	}
	return &report
}
