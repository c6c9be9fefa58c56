package budget

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

const (
	// What JSON costs while it is decoded and passed on, in bytes of memory.
	byteCost  = 8
	valueCost = 400

	// These keep the values of JSON from costing much more than its text.
	freeValues    = 100_000
	bytesPerValue = 64

	// maxStray bounds the bytes that are not UTF-8, each of which is decoded as three.
	maxStray = 1 << 20
)

// ErrTooCostly marks JSON that would take far more memory than its size.
var ErrTooCostly = errors.New("it would take too much memory")

// Cost is the memory that work on text of this size takes.
func Cost(size int64) int64 { return byteCost * size }

// MaxValues is how many values and keys may be decoded from JSON of this size.
func MaxValues(size int64) int64 { return freeValues + size/bytesPerValue }

// CheckValues refuses more than MaxValues.
func CheckValues(values, size int64) error {
	if values <= MaxValues(size) {
		return nil
	}
	return fmt.Errorf("%w, with over %d values and keys (the limit is %d, and one more for each %d bytes)",
		ErrTooCostly, MaxValues(size), freeValues, bytesPerValue)
}

// Body is a request's, received whole before any of it is decoded, so that a slow sender holds no memory.
type Body struct {
	*scratch.Spool
	jsonio.Shape
}

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// Receive reads r to its end. A large body goes to dir. Unless there is an error, the caller closes it.
func Receive(dir string, r io.Reader) (*Body, error) {
	b := &Body{Spool: &scratch.Spool{Dir: dir}}
	buffer := copyBuffers.Get().(*[32 << 10]byte)
	defer copyBuffers.Put(buffer)
	if _, err := io.CopyBuffer(io.MultiWriter(b.Spool, &b.Shape), r, buffer[:]); err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

// Cost is what to Hold while the body is worked on.
func (b *Body) Cost() int64 { return Cost(b.Size()) + valueCost*min(b.Values, MaxValues(b.Size())) }

// Check is the function Check for this body.
func (b *Body) Check() error { return Check(b.Shape, b.Size()) }

// CheckText is Check for a reader that has its own bound on values.
func (b *Body) CheckText() error { return Check(jsonio.Shape{Stray: b.Stray}, b.Size()) }

// Check refuses JSON that is too costly to decode whole.
func Check(shape jsonio.Shape, size int64) error {
	if shape.Stray > maxStray {
		return fmt.Errorf("%w, with over %d MiB that is not UTF-8; send binary data in base64", ErrTooCostly,
			maxStray>>20)
	} else if err := CheckValues(shape.Values, size); err != nil {
		return fmt.Errorf("%w; send fewer at once", err)
	}
	return nil
}
