package scoring

import (
	"strings"
	"testing"
)

func TestParseReward(t *testing.T) {
	for text, want := range map[string]float64{"1\n": 1, "\uFEFF 0.25\r\n": 0.25, "-1e0": -1, `{"a": 0.5}`: 0.5, `{"a": 1, "reward": 0}`: 0} {
		got, metrics, err := parseReward([]byte(text))
		if err != nil || got != want || len(metrics) != strings.Count(text, ":") {
			t.Errorf("%q gives %v, %v, %v; want %v", text, got, metrics, err, want)
		}
	}
	for _, text := range []string{"", "nan", "inf", "1e999", "1 1", "yes", "{}", `{"a": 1, "b": 1}`, `{"reward": null}`, `{"reward": "1"}`, `{"reward": 1e999}`, "[1]"} {
		if got, _, err := parseReward([]byte(text)); err == nil {
			t.Errorf("%q gives %v, want an error", text, got)
		}
	}
}

func TestExcerptKeepsBothEnds(t *testing.T) {
	e := newExcerpt(4096)
	for _, text := range []string{"first", strings.Repeat("x", 1<<20), "last"} {
		_, _ = e.Write([]byte(text))
	}
	if got := e.String(); len(got) > 4200 || !strings.HasPrefix(got, "first") || !strings.HasSuffix(got, "last") {
		t.Errorf("kept %d bytes: %.20q…", len(got), got)
	}
}
