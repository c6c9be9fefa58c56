package scoring

import (
	"encoding/json"
	"iter"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

// Bounds that keep arithmetic on a hostile number cheap. Longer ones match only as text.
const (
	maxDigits   = 10_000
	maxExponent = 1000
)

var decimalForm = regexp.MustCompile(`^[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE]([+-]?\d+))?$`)

// parseDecimal returns nil for anything but a plain decimal number, so for nan, inf, 0x10 and 1_0.
func parseDecimal(text string) *big.Rat {
	if len(text) > maxDigits {
		return nil
	}
	m := decimalForm.FindStringSubmatch(text)
	if m == nil {
		return nil
	}
	if exponent, err := strconv.Atoi(m[1]); m[1] != "" && (err != nil || exponent > maxExponent || exponent < -maxExponent) {
		return nil
	}
	value, _ := new(big.Rat).SetString(text)
	return value
}

// exactly returns the decimal that a user wrote, rather than the nearest binary fraction.
func exactly(f float64) *big.Rat {
	if value := parseDecimal(strconv.FormatFloat(f, 'e', -1, 64)); value != nil {
		return value
	}
	return new(big.Rat)
}

func distance(a, b *big.Rat) *big.Rat {
	d := new(big.Rat).Sub(a, b)
	return d.Abs(d)
}

// comparison decides whether a program's output is the expected one.
type comparison struct {
	tokens, lenient bool
	tolerance       *big.Rat // nil: numbers are text
}

func comparisonOf(score tasks.Score) (comparison, error) {
	c, tolerance := comparison{tokens: true}, score.Tolerance
	switch score.Compare {
	case "", "exact":
		c.tokens = tolerance > 0
	case "tokens":
	case "tolerance", "lenient":
		c.lenient = score.Compare == "lenient"
		if tolerance == 0 && c.lenient {
			tolerance = 1e-5
		} else if tolerance == 0 {
			tolerance = 1e-6
		}
	default:
		return c, &TaskError{Reason: "this worker knows no comparison named " + strconv.Quote(score.Compare) + ": upgrade it"}
	}
	if tolerance > 0 {
		c.tolerance = exactly(tolerance)
	}
	return c, nil
}

const blanks = " \t\r\n\v\f"

func (c comparison) sameText(expected, actual string) bool {
	if expected == actual {
		return true
	}
	expected, actual = strings.TrimRight(expected, blanks), strings.TrimRight(actual, blanks)
	if !c.tokens {
		return pairwise(strings.Lines(expected), strings.Lines(actual), func(e, a string) bool {
			return strings.TrimRight(e, blanks) == strings.TrimRight(a, blanks)
		})
	}
	blank := func(r rune) bool { return strings.ContainsRune(blanks, r) }
	return pairwise(strings.FieldsFuncSeq(expected, blank), strings.FieldsFuncSeq(actual, blank), func(e, a string) bool {
		return e == a || c.lenient && len(e) == len(a) && strings.EqualFold(e, a) || c.tolerance != nil && c.sameNumber(e, a)
	})
}

func pairwise(expected, actual iter.Seq[string], same func(e, a string) bool) bool {
	next, stop := iter.Pull(actual)
	defer stop()
	for e := range expected {
		if a, ok := next(); !ok || !same(e, a) {
			return false
		}
	}
	_, more := next()
	return !more
}

func (c comparison) sameNumber(expected, actual string) bool {
	e, a := parseDecimal(expected), parseDecimal(actual)
	if e == nil || a == nil {
		return false
	}
	if c.tolerance == nil {
		return e.Cmp(a) == 0
	}
	off := distance(e, a)
	if !strings.ContainsAny(expected, ".eE") {
		// Whole numbers may be strings of bits, in which 011 is not 11.
		if digits := strings.TrimLeft(actual, "+-"); off.Sign() == 0 && !strings.ContainsAny(actual, ".eE") {
			return digits == strings.TrimLeft(expected, "+-")
		}
		// A share of a large integer would cover its neighbours.
		if off.Cmp(big.NewRat(1, 2)) >= 0 {
			return off.Cmp(c.tolerance) <= 0
		}
	}
	return off.Cmp(c.tolerance) <= 0 || off.Cmp(e.Mul(e.Abs(e), c.tolerance)) <= 0
}

func parseJSON(text string) (value any, ok bool) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	ok = json.Valid([]byte(text)) && decoder.Decode(&value) == nil
	return value, ok
}

// sameResult compares what a function returned, as JSON. If wrapped, the expected list may only hold it.
func (c comparison) sameResult(expected, actual string, wrapped bool) bool {
	e, isJSON := parseJSON(expected)
	if !isJSON { // Python also writes NaN and Infinity
		expected, actual = strings.Join(strings.Fields(expected), ""), strings.Join(strings.Fields(actual), "")
		return expected == actual || wrapped && expected == "["+actual+"]"
	}
	a, ok := parseJSON(actual)
	return ok && (c.sameValue(e, a) || wrapped && c.sameValue(e, []any{a}))
}

func (c comparison) sameValue(expected, actual any) bool {
	if c.lenient {
		expected, actual = asNumber(expected), asNumber(actual)
	}
	switch e := expected.(type) {
	case json.Number:
		a, ok := actual.(json.Number)
		return ok && (e == a || c.sameNumber(string(e), string(a)))
	case []any:
		a, ok := actual.([]any)
		return ok && slices.EqualFunc(e, a, c.sameValue)
	case map[string]any:
		a, ok := actual.(map[string]any)
		for key := range e {
			if value, has := a[key]; !has || !c.sameValue(e[key], value) {
				return false
			}
		}
		return ok && len(a) == len(e)
	}
	return expected == actual
}

// asNumber makes True equal 1, as it does in Python.
func asNumber(value any) any {
	switch value {
	case true:
		return json.Number("1")
	case false:
		return json.Number("0")
	}
	return value
}
