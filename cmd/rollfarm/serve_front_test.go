//go:build linux

package main

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestAStartingServerGivesEachClientAStatusThatItRetries(t *testing.T) {
	for path, want := range map[string]int{"/v1/score": 503, "/run_code": 504, "/t/token/run_code": 504} {
		answer := httptest.NewRecorder()
		if newFront().api().ServeHTTP(answer, httptest.NewRequest(http.MethodPost, path, nil)); answer.Code != want {
			t.Errorf("%s: %d, want %d", path, answer.Code, want)
		}
	}
}
