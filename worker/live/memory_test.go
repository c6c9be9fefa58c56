package live

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/budget/budgettest"
)

func TestACommandTakesLittleMoreMemoryThanItsRequest(t *testing.T) {
	c := newClient(t, "{}")
	budgettest.AtMost(t, "8 MiB of NULs on each stream", 16<<20, func() {
		const request = `{"max_output": 67108864, "command": "head -c 8M /dev/zero; head -c 8M /dev/zero >&2"}`
		response, err := http.Post(c.url+"/exec", "application/json", strings.NewReader(request))
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = response.Body.Close() }()
		if size, err := io.Copy(io.Discard, response.Body); err != nil || size < 2*8<<20*int64(len(`\u0000`)) {
			t.Errorf("got %d bytes, %v", size, err)
		}
	})
	request := `{"argv": [` + strings.Repeat(`"a",`, 2<<20) + `"a"]}`
	budgettest.AtMost(t, "8 MiB of argv", 16<<20, func() { c.expect("POST", "/exec", request, "too_large") })
}

func TestOutputOnDiskKeepsItsTwoEnds(t *testing.T) {
	c := newClient(t, "{}")
	answer := c.expect("POST", "/exec", `{"max_output": 200000, "command": "seq 1000000"}`, `bytes left out]`)
	if !strings.Contains(answer, `"stdout":"1\n2\n`) || !strings.Contains(answer, `\n999999\n1000000\n"`) {
		t.Errorf("got %.100s ... %s", answer, answer[max(0, len(answer)-100):])
	}
}
