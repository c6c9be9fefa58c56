package tasks

import (
	"crypto/sha256"
	"encoding/json"
)

// ImageSet holds images by what they say. The zero value is empty.
type ImageSet struct{ keys map[[sha256.Size]byte]bool }

func (s *ImageSet) add(image Image) {
	if s.keys == nil {
		s.keys = map[[sha256.Size]byte]bool{}
	}
	s.keys[image.key()] = true
}

// Has reports whether the set holds the image.
func (s ImageSet) Has(image Image) bool { return s.keys[image.key()] }

// key is the same before and after an image is stored in a plan.
func (i Image) key() [sha256.Size]byte {
	text, _ := json.Marshal(i) // it holds only text
	return sha256.Sum256(text)
}
