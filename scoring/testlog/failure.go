package testlog

import (
	"regexp"
	"strings"
)

// failedClosing is the closing line of pytest or unittest after a test that ran has failed.
var failedClosing = regexp.MustCompile(`(?m)^[= ]*\d+ failed\b.* in \d+\.\d+ ?s.*$|^FAILED \((?:failures|errors)=\d.*\)$`)

// ShowsFailure reports whether a runner says, anywhere in a log, that a test failed.
func ShowsFailure(log string) bool {
	return failedClosing.MatchString(colour.ReplaceAllString(log, ""))
}

// EndsInFailure reports whether that is the last thing in the log.
func EndsInFailure(log string) bool {
	log = strings.TrimSpace(log)
	// unittest counts a module that it cannot import as a test.
	return ShowsFailure(log[strings.LastIndexByte(log, '\n')+1:]) && !strings.Contains(log, "unittest.loader._FailedTest")
}
