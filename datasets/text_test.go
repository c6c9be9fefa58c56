package datasets

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"testing"
)

func TestInflationIsBounded(t *testing.T) {
	var member bytes.Buffer
	w := gzip.NewWriter(&member)
	_, err := w.Write(make([]byte, 1<<20))
	if err := errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	r, err := inflate(bytes.NewReader(bytes.Repeat(member.Bytes(), freeInflation>>20+2)))
	if err != nil {
		t.Fatal(err)
	}
	if n, err := io.Copy(io.Discard, r); !errors.Is(err, errInflation) || n < freeInflation {
		t.Errorf("read %d bytes: %v", n, err)
	}
}
