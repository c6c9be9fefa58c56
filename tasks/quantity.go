package tasks

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	maxSize     = 1 << 50
	maxDuration = 365 * 24 * time.Hour
)

var (
	quantityForm = regexp.MustCompile(`^([+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z/]*)$`)
	sizeUnit     = regexp.MustCompile(`^(?:([kmgt])i?)?b?$`)
	timeUnits    = map[string]time.Duration{
		"ms": time.Millisecond,
		"":   time.Second, "s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
		"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hour": time.Hour, "hours": time.Hour,
		"d": 24 * time.Hour, "day": 24 * time.Hour, "days": 24 * time.Hour,
	}
)

// quantity splits a number from its unit, which it returns in lower case.
func (v value) quantity() (number float64, unit string, ok bool) {
	parts := quantityForm.FindStringSubmatch(strings.ToLower(strings.TrimSpace(v.node.Value)))
	if parts == nil {
		return 0, "", false
	}
	number, err := strconv.ParseFloat(strings.ReplaceAll(parts[1], "_", ""), 64)
	return number, parts[2], err == nil
}

// integer reads a whole number. It is decimal even with a leading zero.
func integer(least, most int64) func(value) int64 {
	return func(v value) int64 {
		n, err := strconv.ParseInt(strings.ReplaceAll(strings.TrimSpace(v.node.Value), "_", ""), 10, 64)
		if f, unit, ok := v.quantity(); err != nil && ok && unit == "" && f == math.Trunc(f) && math.Abs(f) < 1<<53 {
			n, err = int64(f), nil
		}
		if err != nil || n < least || n > most {
			v.fail("%s is not allowed here; write a whole number from %d to %d", v.found(), least, most)
			return 0
		}
		return n
	}
}

// size reads bytes. As in Docker every unit is a power of 1024, however it is spelled.
func size(least int64, suffix string) func(value) int64 {
	return func(v value) int64 {
		n, unit, ok := v.quantity()
		parts := sizeUnit.FindStringSubmatch(strings.TrimSuffix(unit, suffix))
		if !ok || parts == nil {
			v.fail("%s is not a size; write it like 512MiB or 2GiB", v.found())
			return 0
		}
		if parts[1] != "" {
			n = math.Ldexp(n, 10*(1+strings.Index("kmgt", parts[1])))
		}
		switch {
		case unit == "" && n >= 1 && n < float64(least):
			v.fail("%s without a unit means bytes, which is too little; add a unit, as in %gMiB", v.found(), n)
		case n < float64(least) || n > maxSize:
			v.fail("%s is out of range; write a size from %s to %s", v.found(), formatSize(least), formatSize(maxSize))
		default:
			return int64(n)
		}
		return 0
	}
}

func formatSize(n int64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for len(units) > 1 && n >= 1024 && n%1024 == 0 {
		n, units = n/1024, units[1:]
	}
	return fmt.Sprint(n, units[0])
}

// duration reads a time. A bare number is in seconds.
func duration(v value) time.Duration {
	var nanoseconds float64
	if n, unit, ok := v.quantity(); ok && timeUnits[unit] != 0 {
		nanoseconds = math.Round(n * float64(timeUnits[unit]))
	} else if d, err := time.ParseDuration(strings.ReplaceAll(v.node.Value, " ", "")); err == nil {
		nanoseconds = float64(d)
	} else {
		v.fail("%s is not a time; write it like 30s, 1.5m or 2h", v.found())
		return 0
	}
	if nanoseconds < float64(time.Millisecond) || nanoseconds > float64(maxDuration) {
		v.fail("%s is out of range; write a time from 1ms to 365d", v.found())
		return 0
	}
	return time.Duration(nanoseconds)
}

// cpus reads a number of CPUs, or of thousandths as in Kubernetes' 500m.
func cpus(v value) float64 {
	n, unit, ok := v.quantity()
	if unit == "m" {
		n, unit = n/1000, ""
	}
	if !ok || unit != "" || n < 0.01 || n > 1024 {
		v.fail("%s is not a number of CPUs; write one from 0.01 to 1024", v.found())
		return 0
	}
	return n
}
