package blob

import (
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"io"
)

// Verify returns a reader that fails in place of its end, with the error that
// mismatch gives, unless the content has the digest. A Sink then keeps none of it.
func Verify(r io.Reader, digest string, mismatch func(got string) error) io.Reader {
	return &verifier{r, sha256.New(), digest, mismatch}
}

type verifier struct {
	from     io.Reader
	hash     hash.Hash
	digest   string
	mismatch func(got string) error
}

func (v *verifier) Read(p []byte) (int, error) {
	n, err := v.from.Read(p)
	v.hash.Write(p[:n])
	if err == io.EOF {
		if got := prefix + hex.EncodeToString(v.hash.Sum(nil)); got != v.digest {
			err = v.mismatch(got)
		}
	}
	return n, err
}
