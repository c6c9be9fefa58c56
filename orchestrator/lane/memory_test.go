package lane

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/budget/budgettest"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

func TestACallTakesLittleMoreMemoryThanItsBody(t *testing.T) {
	lanes, _ := openServers(t, "sound")
	const size = 2 << 20
	var keys strings.Builder
	for i := 0; keys.Len() < size; i++ {
		fmt.Fprintf(&keys, `"%x":"",`, i)
	}
	for name, c := range map[string]struct{ keys, refusal string }{
		"tiny values":  {keys: `"metadata": {"x": [` + strings.Repeat("1,", size/2) + `1]}`},
		"many keys":    {keys: `"metadata": {` + keys.String() + `"z": 1}`},
		"long escapes": {keys: `"metadata": {"x": "` + strings.Repeat("<", size) + `"}`},
		"many files":   {`"files": {` + keys.String() + `"z": ""}`, "values and keys"},
		"stray bytes":  {`"prompt": "` + strings.Repeat("\xff", size) + `"`, "UTF-8"},
	} {
		body := `{"items": [{"completion": "1", "task": {"score": {"type": "answer", "expected": 1}, ` + c.keys +
			`}}]}`
		budgettest.AtMost(t, name, 10*size+8<<20, func() {
			call, err := lanes[0].Accept(t.Context(), access.Local, strings.NewReader(body), "")
			if err == nil {
				defer call.Close()
				err = call.Score(t.Context(), func(r Result) { _, _ = io.Copy(io.Discard, r) })
			}
			if (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
				t.Errorf("%s: %v", name, err)
			}
		})
	}
}

// A trainer's tasks may never come again.
func TestTasksThatWereScoredAreForgotten(t *testing.T) {
	lanes, _ := openServers(t, "sound")
	prompt := strings.Repeat("a", 64<<10)
	budgettest.AtMost(t, "scoring 32 MiB of tasks", 16<<20, func() {
		for i := range 512 {
			body := fmt.Sprintf(`{"items": [{"completion": "", "task": {"prompt": "%s", "expected": %d}}]}`, prompt, i)
			call, err := lanes[0].Accept(t.Context(), access.Local, strings.NewReader(body), "")
			must(t, err)
			call.Close()
		}
	})
}
