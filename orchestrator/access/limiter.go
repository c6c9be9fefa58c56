package access

import (
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// maxKeys bounds a Limiter's memory. Keys beyond it share one allowance.
const maxKeys = 10_000

// Limiter gives each key a rate of its own. It is safe for concurrent use.
type Limiter struct {
	mu       sync.Mutex
	keys     map[string]*rate.Limiter
	overflow *rate.Limiter
	swept    time.Time
}

// NewLimiter allows each key burst events at once, and perSecond on average.
func NewLimiter(perSecond float64, burst int) *Limiter {
	return &Limiter{keys: map[string]*rate.Limiter{}, overflow: rate.NewLimiter(rate.Limit(perSecond), burst)}
}

// Take counts an event and returns zero, or else says how long until one is allowed.
func (l *Limiter) Take(key string) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	bucket := l.bucket(key, now)
	if bucket.AllowN(now, 1) {
		return 0
	}
	return max(1, time.Duration((1-bucket.TokensAt(now))/float64(bucket.Limit())*float64(time.Second)))
}

func (l *Limiter) bucket(key string, now time.Time) *rate.Limiter {
	if bucket := l.keys[key]; bucket != nil {
		return bucket
	}
	if len(l.keys) >= maxKeys && now.Sub(l.swept) > time.Second {
		l.swept = now
		for key, bucket := range l.keys {
			if bucket.TokensAt(now) >= float64(bucket.Burst()) { // as good as new
				delete(l.keys, key)
			}
		}
	}
	if len(l.keys) >= maxKeys {
		return l.overflow
	}
	l.keys[key] = rate.NewLimiter(l.overflow.Limit(), l.overflow.Burst())
	return l.keys[key]
}
