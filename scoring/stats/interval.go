package stats

import (
	"math"
	"slices"
)

// tail is the chance that an interval leaves on each side.
const tail = 0.025

// Estimate is a mean and its 95% confidence interval, with tasks as the
// independent units. Low and High are nil where the data give no interval.
type Estimate struct {
	Value float64  `json:"value"`
	Low   *float64 `json:"low"`
	High  *float64 `json:"high"`
}

// bounds are what a value can be at all.
type bounds struct{ low, high float64 }

var (
	unit      = bounds{0, 1}
	unbounded = bounds{math.Inf(-1), math.Inf(1)}
)

// estimate gives Student's t interval for the mean of one value per task. With
// weights it is the cluster-robust interval, which is the same when they are equal.
func estimate(values, weights []float64, within bounds) *Estimate {
	if len(values) == 0 {
		return nil
	}
	weight := func(i int) float64 {
		if weights == nil {
			return 1
		}
		return weights[i]
	}
	// Scaling by a power of two is exact, and keeps absurd rewards from overflowing.
	least, most := slices.Min(values), slices.Max(values)
	_, exponent := math.Frexp(max(-least, most))
	var total, sum, squares float64
	for i, v := range values {
		total += weight(i)
		sum += weight(i) * math.Ldexp(v, -exponent)
	}
	mean := sum / total
	e := &Estimate{Value: min(most, max(least, math.Ldexp(mean, exponent)))}
	n := float64(len(values))
	if n < 2 || least == most && within == unbounded {
		return e
	}
	if least == most {
		// No spread is no proof of certainty: this share of tasks could differ and not have been drawn.
		unseen := 1 - math.Pow(tail, 1/n)
		e.Low, e.High = new(least-unseen*(least-within.low)), new(least+unseen*(within.high-least))
		return e
	}
	for i, v := range values {
		residual := weight(i) * (math.Ldexp(v, -exponent) - mean) / total
		squares += residual * residual
	}
	margin := math.Ldexp(studentT(len(values)-1)*math.Sqrt(squares*n/(n-1)), exponent)
	e.Low, e.High = new(finite(max(within.low, e.Value-margin))), new(finite(min(within.high, e.Value+margin)))
	return e
}

// finite keeps a number within what JSON can hold.
func finite(v float64) float64 { return max(-math.MaxFloat64, min(math.MaxFloat64, v)) }

// studentT returns the quantile of Student's t distribution that leaves tail above it.
func studentT(freedom int) float64 {
	if n := float64(freedom); freedom > 2000 { // Fisher's expansion
		z := math.Sqrt2 * math.Erfinv(1-2*tail)
		return z + (z*z*z+z)/(4*n) + (5*math.Pow(z, 5)+16*z*z*z+3*z)/(96*n*n)
	}
	low, high := 0.0, math.Pi/2
	for range 60 {
		if angle := (low + high) / 2; centralMass(angle, freedom) < 1-2*tail {
			low = angle
		} else {
			high = angle
		}
	}
	return math.Sqrt(float64(freedom)) * math.Tan(low)
}

// centralMass is the chance that |t| < sqrt(freedom)*tan(angle), by the finite
// series of Abramowitz and Stegun, 26.7.3 and 26.7.4.
func centralMass(angle float64, freedom int) float64 {
	sin, cos := math.Sincos(angle)
	odd := freedom % 2
	sum, term := 0.0, math.Pow(cos, float64(odd))
	for power := odd; power <= freedom-2; power += 2 {
		sum += term
		term *= cos * cos * float64(power+1) / float64(power+2)
	}
	if odd == 1 {
		return (angle + sin*sum) * 2 / math.Pi
	}
	return sin * sum
}

// passAt is the chance that k of n samples, drawn without replacement, include one of those that passed.
func passAt(k, n, passed int64) float64 {
	if k == 1 {
		return float64(passed) / float64(n)
	}
	if n-passed < k {
		return 1
	}
	// The chance of missing is symmetric in k and passed, so the shorter product does.
	miss := 1.0
	for i := range min(k, passed) {
		miss *= float64(n-max(k, passed)-i) / float64(n-i)
	}
	return 1 - miss
}
