package scoring

import (
	"math/big"
	"strconv"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

func TestComparisons(t *testing.T) {
	for _, c := range []struct {
		compare, expected, actual string
		same                      bool
	}{
		{"", "a b\nc\n", "a b \r\nc\r\n\r\n", true},
		{"", "a b", "a  b", false},
		{"", "a", " a", false},
		{"", "a\nb", "a\n\nb", false},
		{"tokens", "a b\n", " a\nb", true},
		{"tokens", "a b", "a b c", false},
		{"tokens", "a b", "a", false},
		{"tokens", "1.0", "1", false},
		{"tolerance", "0.333333333333", "0.333333", true},
		{"tolerance", "0.333333333333", "0.33333", false},
		{"tolerance", "1000000000.0", "1000000001", true},
		{"tolerance", "1000000000", "1000000001", false},
		{"tolerance", "1000000000", "1000000001.0", false},
		{"tolerance", "1000000000", "1000000000.001", true},
		{"tolerance", "0", "-0.0", true},
		{"tolerance", "1.0", "nan", false},
		{"tolerance", "1e308", "inf", false},
		{"tolerance", "1.0", "1e999999999", false},
		{"tolerance", "16", "0x10", false},
		{"tolerance", "YES", "yes", false},
		{"lenient", "YES 0.5", "yes\n0.500009", true},
		{"lenient", "0.5", "0.50002", false},
		{"lenient", "0011", "11", false},
	} {
		comparison, err := comparisonOf(tasks.Score{Compare: c.compare})
		if err != nil || comparison.sameText(c.expected, c.actual) != c.same {
			t.Errorf("%+v: got the opposite, or %v", c, err)
		}
	}
}

func TestReturnedValues(t *testing.T) {
	for _, c := range []struct {
		expected, actual string
		wrapped, same    bool
	}{
		{`{"a": [1, 2.0], "b": null}`, `{"b": null, "a": [1.0, 2]}`, false, true},
		{`{"a": null}`, `{"b": null}`, false, false},
		{"[3]", "3", true, true},
		{"[3]", "3", false, false},
		{"9007199254740993", "9007199254740992", false, false},
		{`"1"`, "1", false, false},
		{"null", "", false, false},
		{"1", "1 2", false, false},
		{"1", "[1]", false, false},
		{"[Infinity]", "Infinity", true, true},
	} {
		for _, lenient := range []bool{false, true} {
			if (comparison{lenient: lenient}).sameResult(c.expected, c.actual, c.wrapped) != c.same {
				t.Errorf("%+v: got the opposite", c)
			}
		}
	}
}

func FuzzParseDecimal(f *testing.F) {
	for _, seed := range []string{"1", "-.5e3", "010", "1e999999999", "nan", "1_0", "5."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if value := parseDecimal(text); value != nil {
			want, _ := strconv.ParseFloat(text, 64)
			if got, _ := new(big.Rat).Set(value).Float64(); got != want {
				t.Errorf("%q is read as %g, want %g", text, got, want)
			}
		}
	})
}
