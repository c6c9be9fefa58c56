package workertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Descendants lists the live processes below one, parents first.
func Descendants(ancestor int) []int {
	children := map[int][]int{}
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		text, _ := os.ReadFile(path)
		var pid, parent int
		var state string
		_, _ = fmt.Sscan(string(text), &pid)
		_, _ = fmt.Sscan(string(text[strings.LastIndexByte(string(text), ')')+1:]), &state, &parent)
		if state != "Z" {
			children[parent] = append(children[parent], pid)
		}
	}
	found := []int{ancestor}
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return found[1:]
}
