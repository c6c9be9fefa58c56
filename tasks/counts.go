package tasks

import "math"

// Counts are the figures of some rows that a progress bar needs.
type Counts struct {
	Rows      int64   `json:"rows"`
	Scored    int64   `json:"scored"`
	Passed    int64   `json:"passed"`
	RewardSum float64 `json:"reward_sum"`
}

// Merge adds other to c.
func (c *Counts) Merge(other Counts) {
	c.Rows += other.Rows
	c.Scored += other.Scored
	c.Passed += other.Passed
	// JSON cannot hold the infinity that absurd rewards would add up to.
	c.RewardSum = max(-math.MaxFloat64, min(math.MaxFloat64, c.RewardSum+other.RewardSum))
}

// Add counts a row.
func (c *Counts) Add(row Result) {
	one := Counts{Rows: 1}
	if row.Status == StatusScored && row.Reward != nil {
		one.Scored, one.RewardSum = 1, *row.Reward
	}
	if row.Passed != nil && *row.Passed {
		one.Passed = 1
	}
	c.Merge(one)
}
