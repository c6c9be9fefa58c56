package plan

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// Seeds fit a signed 32-bit integer, which every generator accepts.
const (
	seedBits = 31
	seedMask = 1<<seedBits - 1
)

// RolloutSeed is the seed that a job gives to a sample of a task. It permutes the sample numbers,
// keyed by the job's seed and the task. Every step can be undone, so two samples of a task never share a seed.
func RolloutSeed(jobSeed int64, taskID string, sample int64) int64 {
	key := sha256.Sum256(fmt.Appendf(nil, "rollout\x00%d\x00%s", jobSeed, taskID))
	x := uint32(sample)
	for round := range 4 {
		x += binary.BigEndian.Uint32(key[8*round:])
		x *= binary.BigEndian.Uint32(key[8*round+4:]) | 1
		x &= seedMask
		x ^= x >> 15
	}
	return int64(x)
}

// GraderSeed is the seed that a job gives to a task's grader. It mixes in the scorer, which the agent never sees.
func GraderSeed(jobSeed int64, task *tasks.Task) (int64, error) {
	key := sha256.New()
	_, _ = fmt.Fprintf(key, "grader\x00%d\x00%s\x00", jobSeed, task.ID)
	if err := jsonio.EncodeEscaped(key, &task.Score); err != nil {
		return 0, err
	}
	return int64(binary.BigEndian.Uint32(key.Sum(nil)) & seedMask), nil
}

// seedPair has the job's seed too, since plans that differ in it share their chunks.
type seedPair struct{ job, grader int64 }

func (c *chunkBody) graderSeed(jobSeed int64, task int) (int64, error) {
	if known := c.seeds[task].Load(); known != nil && known.job == jobSeed {
		return known.grader, nil
	}
	seed, err := GraderSeed(jobSeed, &c.Tasks[task])
	if err == nil {
		c.seeds[task].Store(&seedPair{jobSeed, seed})
	}
	return seed, err
}
