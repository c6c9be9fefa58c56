package scoring

import (
	"math/big"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"
)

// quantity is a number as people and models write it.
type quantity struct {
	value   *big.Rat
	percent bool
}

// equals lets 50% stand for both 50 and 0.5.
func (q quantity) equals(other quantity, tolerance *big.Rat) bool {
	near := func(a, b *big.Rat) bool { return distance(a, b).Cmp(tolerance) <= 0 }
	if other.percent {
		q, other = other, q
	}
	return near(q.value, other.value) ||
		q.percent && !other.percent && near(new(big.Rat).Quo(q.value, big.NewRat(100, 1)), other.value)
}

var (
	typography = strings.NewReplacer(
		"−", "-", "–", "-", "‐", "-", "‑", "-", "‒", "-", "－", "-", "\u00a0", " ", "\u202f", ",", "\u2009", ",",
		"×", `\times`, "⁄", "/",
		`\dfrac`, `\frac`, `\tfrac`, `\frac`, `\left`, "", `\right`, "", `\displaystyle`, "", `^{\circ}`, "°", `^\circ`, "°",
		"{,}", ",", `,\! `, ",", `\!`, "", `\,`, " ", `\;`, " ", `\ `, " ", `\quad`, " ", `\%`, "%", `\$`, "", "$",
		"", "€", "", "£", "", "¥", "", "₹", "",
		`\(`, "", `\)`, "", `\[`, "", `\]`, "", "**", "", "`", "")
	textCommand = regexp.MustCompile(`\\(?:text(?:bf|it|rm|sf)?|math(?:rm|bf)|mbox|underline)\s*\{([^{}]*)\}`)
	thinGroups  = regexp.MustCompile(`\d(?:\\,\d{3})+`)
	shortFrac   = regexp.MustCompile(`\\frac\s*(\d)(\d)`)
	starPower   = regexp.MustCompile(`(\d|\b[a-z])\*\*(\d)`)
	// vulgarFraction is one such as ⅓, with the whole number before it.
	vulgarFraction = regexp.MustCompile(`(\d ?)?[¼-¾⅐-⅞]`)
)

// plainText removes the markup and currency signs around an answer.
func plainText(text string) string {
	text = thinGroups.ReplaceAllStringFunc(text, func(s string) string { return strings.ReplaceAll(s, `\,`, ",") })
	text = vulgarFraction.ReplaceAllStringFunc(starPower.ReplaceAllString(text, "$1^$2"), func(s string) string {
		fraction := strings.TrimLeft(s, "0123456789 ")
		return strings.TrimSpace(strings.TrimSpace(strings.TrimSuffix(s, fraction)) + " " + norm.NFKD.String(fraction))
	})
	text = textCommand.ReplaceAllString(typography.Replace(text), " $1")
	return shortFrac.ReplaceAllString(text, `\frac{$1}{$2}`)
}

const digitsForm = `(?:\d{1,3}(?:,\d{3})+\b(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?`

// numberForm has the groups: sign, whole part of a mixed number, two for each kind of
// fraction, a plain number and its power of ten, a word of scale, and percent.
var numberForm = regexp.MustCompile(`([+-]?)(?:(\d+ ?)??\\frac\s*\{\s*(-?` + digitsForm + `)\s*\}\s*\{\s*(-?` + digitsForm + `)\s*\}` +
	`|(\d+ )??(` + digitsForm + `) ?/ ?(` + digitsForm + `)` +
	`|(` + digitsForm + `)(?: ?(?:\\times|\\cdot|[x*]) ?10\^\{?([+-]?\d+)\}?)?)` +
	`(?: (hundred|thousand|million|billion|trillion)\b)?( ?%| percent\b)?`)

var scales = map[string]int64{"": 1, "hundred": 100, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}

// mention is a number in a text. Its value is nil if it is out of bounds, or divides by zero.
type mention struct {
	quantity
	start, end int
}

func mentionsIn(text string) (all []mention) {
	for _, at := range numberForm.FindAllStringSubmatchIndex(text, -1) {
		group := func(n int) string {
			if at[2*n] < 0 {
				return ""
			}
			return strings.ReplaceAll(strings.TrimSpace(text[at[2*n]:at[2*n+1]]), ",", "")
		}
		m := mention{quantity{percent: group(11) != ""}, at[0], at[1]}
		var negative bool
		m.start, negative = signBefore(text, at[3])
		switch {
		case group(9) != "":
			m.value = parseDecimal(group(8) + "e" + group(9))
		case group(8) != "":
			m.value = parseDecimal(group(8))
		default:
			m.value = fraction(group(2)+group(5), group(3)+group(6), group(4)+group(7))
		}
		if m.value != nil {
			m.value.Mul(m.value, big.NewRat(scales[group(10)], 1))
			if negative {
				m.value.Neg(m.value)
			}
		}
		all = append(all, m)
	}
	return all
}

// sign has a group for each way to write one. The dashes of "16-7", "Total - 7" and a list's "- 7" are none.
var sign = regexp.MustCompile(`(?:^|[^a-zA-Z\d)])([+-])$` +
	`|(?:^|[=:({≈]|\b(?:is|are|was|be|equals?|gets?|gives?|leaves|have|obtain|to|of|at|so)\b) *(- +)$` +
	`|(?i)(?:^|[^\d\s]|\D )\b((?:negative|minus) +)$`)

// signBefore returns where the number whose digits start at an index starts with its sign.
func signBefore(text string, digits int) (start int, negative bool) {
	from := max(0, digits-24)
	before := strings.ToLower(strings.TrimRight(text[from:digits], " "))
	endsWith := func(word string) bool { return strings.HasSuffix(before, word) }
	if !slices.ContainsFunc([]string{"+", "-", "negative", "minus"},
		endsWith) { // which is far quicker than the pattern
		return digits, false
	}
	at := sign.FindStringSubmatchIndex(text[from:digits])
	if at == nil {
		return digits, false
	}
	start = from + max(at[2], at[4], at[6])
	return start, text[start] != '+'
}

func fraction(whole, numerator, denominator string) *big.Rat {
	w, n, d := parseDecimal("0"+whole), parseDecimal(numerator), parseDecimal(denominator)
	if w == nil || n == nil || d == nil || d.Sign() == 0 {
		return nil
	}
	return w.Add(w, n.Quo(n, d))
}

var (
	beforeNumber = regexp.MustCompile(`^[\s*_:]*(?:[A-Za-z]\w* ?=|=|≈|~|\\approx|(?i:about|approximately))?\s*$`)
	unitWords    = regexp.MustCompile(`^(?:°[CF]?|(?:\pL{2,}|\s+\pL+)(?:\^\{?[23]\}?)?(?:[\s/'.-]+\pL+(?:\^\{?[23]\}?)?)*)?[\s.!*_]*$`)
	doubt        = regexp.MustCompile(`(?i)\b(?:or|maybe|perhaps|possibly|alternatively|could be|might be)\b`)
)

// parseQuantity reads text that is one number, with or without a unit.
func parseQuantity(text string, units bool) (quantity, bool) {
	if len(text) > 2*maxDigits {
		return quantity{}, false
	}
	text = plainText(text)
	found := mentionsIn(text)
	if len(found) == 0 || found[0].value == nil || !beforeNumber.MatchString(text[:found[0].start]) {
		return quantity{}, false
	}
	rest := text[found[0].end:]
	if formulaGoesOn(rest) {
		return quantity{}, false
	}
	return found[0].quantity, strings.Trim(rest, blanks+".°") == "" || units && unitWords.MatchString(rest) && !doubt.MatchString(rest)
}
