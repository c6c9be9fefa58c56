// Package shell writes text for sh to read.
package shell

import "strings"

// Quote makes text one word.
func Quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
