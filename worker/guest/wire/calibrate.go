package wire

import (
	"math"
	"sort"
	"strconv"
)

// Calibrate does a fixed amount of work and returns its checksum. Host and
// guest both run it, to find what emulation costs. Like an interpreter, it is
// made of indirect calls, hashing, allocation and a little floating point.
func Calibrate() float64 {
	var total float64
	for round := range 40 {
		counts := map[string]float64{}
		var words []string
		for i := range 2000 {
			word := strconv.Itoa((i*7919 + round) % 1499)
			counts[word] += math.Sqrt(float64(i))
			words = append(words, word)
		}
		sort.Slice(words, func(a, b int) bool { return counts[words[a]] < counts[words[b]] })
		total += counts[words[0]]
	}
	return total
}
