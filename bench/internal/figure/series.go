// Package figure takes measurements in turns, and publishes them in docs/performance.md.
package figure

import (
	"context"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
)

// Contender is one of the things that a benchmark compares.
type Contender struct {
	Name string
	// Measure takes one sample. It fails on a wrong verdict.
	Measure func(context.Context) (float64, error)
}

// Interleave measures each contender once a round, and returns their series in the order given.
// Each round starts one contender later, so that a host's drift favours none.
func Interleave(ctx context.Context, rounds int, contenders ...Contender) ([]Series, error) {
	if rounds < 1 {
		return nil, fmt.Errorf("cannot measure %d rounds; ask for 1 or more", rounds)
	}
	all := make([]Series, len(contenders))
	for round := range rounds {
		for turn := range contenders {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			i := (round + turn) % len(contenders)
			sample, err := contenders[i].Measure(ctx)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", contenders[i].Name, err)
			}
			all[i] = Series{contenders[i].Name, append(all[i].Samples, sample)}
			if *verbose {
				fmt.Fprintf(os.Stderr, "round %d of %d: %s: %s\n", round+1, rounds, contenders[i].Name, Number(sample))
			}
		}
	}
	return all, nil
}

// Series is a contender's samples. Its statistics need at least one.
type Series struct {
	Name    string
	Samples []float64
}

// Add appends a sample.
func (s *Series) Add(sample float64) { s.Samples = append(s.Samples, sample) }

// Median is the middle sample, or the mean of the middle two.
func (s Series) Median() float64 {
	sorted := slices.Sorted(slices.Values(s.Samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Quantile is the least sample that the share q of them do not exceed.
func (s Series) Quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s.Samples))[max(0, int(math.Ceil(q*float64(len(s.Samples))))-1)]
}

// Min is the least sample.
func (s Series) Min() float64 { return slices.Min(s.Samples) }

// Max is the greatest sample.
func (s Series) Max() float64 { return slices.Max(s.Samples) }

// Spread is the samples' range, for a table.
func (s Series) Spread() string {
	if len(s.Samples) == 1 {
		return "one run"
	}
	return Number(s.Min()) + "–" + Number(s.Max())
}

// Number writes three significant digits, or all the whole ones, with commas.
func Number(value float64) string {
	if math.Abs(value) < 999.5 {
		rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
		return strconv.FormatFloat(rounded, 'f', -1, 64)
	}
	text := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(text) - 3; i > 0 && text[i-1] != '-'; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
