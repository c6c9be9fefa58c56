package scoring

import (
	"regexp"
	"strings"
)

// A number that is one part of a formula, as the 3 of 3√2 or x+3, is not the formula's value.
// These patterns find such a formula in plain text, by what stands next to the number.
const (
	// operandEnd and operandStart are the edges of a number, a variable or a bracket, but not of a word.
	operandEnd   = `(?:[\d)\]}!°\p{Greek}\p{No}]|(?:^|[^\pL'’])[a-zA-Z]|\\[a-zA-Z]+|\bpi)`
	operandStart = `(?:-?[\d.]*\d|[(\[{|√∛∜∞\p{Greek}]|\\[a-zA-Z]|[b-zB-HJ-Z](?:$|[^\pL'’])|[aA](?:$|[^\pL ])` +
		`|pi\b|sqrt)`
	operator     = `[×÷·⋅±∓^√∛∜≠≤≥]`
	functionName = `(?:sqrt|cbrt|root|log|ln|exp|(?:arc)?(?:sin|cos|tan)h?|cot|csc)`
	operatorWord = `(?:plus|minus|times|(?:divided|multiplied) by|mod|modulo|choose|over)`
	// connective is a LaTeX command that stands between formulas.
	connective = `approx|implies|(?:[Ll]ong)?[Rr]ightarrow|qquad`
	// notOperator looks like one, but is an arrow, markup or a currency.
	notOperator = `(?:[-=>]>|<\w+>|(?:^|\n)\s*[>+*-]|\\(?:` + connective + `|to|therefore|[Ll]arge)` +
		`|\\(?:boxed|fbox)\s*\{|(?:^|\PL)(?:Rs|USD|EUR|GBP|INR))`
)

// formulaReach is how many bytes on each side of a number are looked at.
const formulaReach = 32

var (
	proseBefore   = regexp.MustCompile(notOperator + `\s*$`)
	formulaBefore = anyPattern(
		`(?:`+operator+`|[{<>⌊⌈]|(?:[<>]|\D!)=)[ (\[]*$`,          // √3, \frac{3, x > 3
		`(?:\\[a-zA-Z]+|(?:\b|\d)`+functionName+`)[ (\[]*$`,       // \pm 3, log(3
		operandEnd+` *[-+*/][ (]*$`,                               // x - 3
		`(?:\+|[\d)] *x|\d `+operatorWord+`|\d out of) +$`,        // 2 x 3, 4 times 3
		`[a-zA-Z\d\p{Greek})}][(\[]*$|[a-zA-Z\d]_$|\d:$|-\($|\|$`, // f(3), a_3, 1:3, -(3), |3
		`[(\[] *[^\s,()]*`+operandEnd+`, *$|[(\[][a-z], *$`,       // (x, 3)
		`(?i:\b(?:not|twice|(?:root|square|cube|power|half|third|factorial|reciprocal) of`+
			`|(?:less|more|greater|fewer|larger|smaller|bigger) than)) $`,
	)
	formulaAfter = anyPattern(
		`^[)\]]*(?:[!(⌋⌉⁰¹²³⁴-⁹⁺⁻ⁿ₀-₉‰]|_[\d{]|[:°.]\d|\.?\\(?:overline|bar|dot)|\]\{)`, // 3!, 3², 3(x+1), 3:2
		`^, *\\(?:frac|sqrt|pi)`, // (3, \pi/2)
		`^[)\]]* *(?:`+operator+`|[π∞]|\\[a-zA-Z]|`+functionName+`(?:\b|\d)|pi\b)`, // 3√2, 3\pi
		`^[)\]]* *(?:[-+*/]|[<>]=? | x | `+operatorWord+` ) *`+operandStart,        // 3 + 4
		`^(?:[a-fi-kn-rt-zBDEG-IKMO-UX-Z\p{Greek}]|[xyz]{2,})(?:$|[^\pL])`,         // 3x and 3k, but not 3m, 3V or 3rd
		`^ +[xyzni](?:$|[^\pL.-]|\.$|\.\s)`,                                        // 3 x
		`^, *[^\s,()]*`+operandEnd+`[)\]]|^, *[a-z][)\]]`,                          // (3, 3)
		`^ (?:squared|cubed|factorial|to the (?:power|\d)|raised to|and an? (?:half|third|quarter)|halves`+
			`|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth)s)\b`,
	)
	proseAfter = regexp.MustCompile(`^[)\]]*(?: *\\(?:` + connective + `|end\{[ae]|checkmark|(?:black)?square` +
		`|quad|Omega)|\s*/ ?[smhdg]\b|\(\pL{3})`)
)

func anyPattern(patterns ...string) *regexp.Regexp {
	return regexp.MustCompile(strings.Join(patterns, "|"))
}

// inFormula reports whether a number in plain text is only a part of something else.
func inFormula(text string, m mention) bool {
	before, signed := text[max(0, m.start-formulaReach):m.start], text[m.start] == '+' || text[m.start] == '-'
	return (formulaBefore.MatchString(before) || signed && subtraction.MatchString(before)) &&
		!proseBefore.MatchString(before) || formulaGoesOn(text[m.end:])
}

// formulaGoesOn is inFormula for what follows a number.
func formulaGoesOn(after string) bool {
	after = after[:min(len(after), formulaReach)]
	return formulaAfter.MatchString(after) && !proseAfter.MatchString(after)
}

// subtraction is what makes the sign of 4 -3 an operator.
var subtraction = regexp.MustCompile(operandEnd + ` *$`)

// exclamation is a ! that ends a sentence after a number. Any other is a factorial.
var exclamation = regexp.MustCompile(`(\d[*_]*)!+([*_"”]*(?:\s*$|\s*\n|\s+[\p{Lu}\p{So}]))`)

// withoutExclamations leaves only the factorials. Text without words is no sentence.
func withoutExclamations(text string) string {
	if !strings.Contains(text, "!") || !word.MatchString(text) {
		return text
	}
	return exclamation.ReplaceAllString(text, "$1.$2")
}

var word = regexp.MustCompile(`\pL{2}`)
