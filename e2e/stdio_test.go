package e2e

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestFiftyMiBOfStandardInputArrivesWhole(t *testing.T) {
	input := strings.Repeat("123456789012345\n", 50<<20/16)
	job := writeJob(t, fmt.Sprintf(`
agent: {samples: samples.jsonl}
tasks: [{id: a, score: {type: stdio, language: shell, cases: [{input: {from: big.in}, output: "%x  -"}]}}]
`, sha256.Sum256([]byte(input))), "big.in", input, "samples.jsonl", `{"task_id": "a", "completion": "sha256sum"}
{"task_id": "a", "completion": "echo it is never read"}`)
	rows, _ := runJob(t, workertest.RuntimeName(), job)
	for _, row := range rows {
		if *row.Reward != float64(1-row.Sample) {
			t.Errorf("sample %d earns %g: %s", row.Sample, *row.Reward, row.GraderOutput)
		}
	}
}
