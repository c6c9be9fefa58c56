package jsonio

import "unicode/utf8"

// Shape measures the JSON that is written to it, in any pieces. It takes text that is not valid too.
type Shape struct {
	// Values counts keys as well. A list or an object that is empty counts twice.
	Values int64
	// Stray counts the bytes that are not UTF-8.
	Stray int64

	begun, inString, escaped bool
	// partial is a character that the last piece left unfinished.
	partial []byte
}

// CountValues returns the Values of a whole text.
func CountValues(text []byte) int64 {
	var s Shape
	s.countValues(text)
	return s.Values
}

// Write never fails.
func (s *Shape) Write(piece []byte) (int, error) {
	s.countValues(piece)
	s.countStray(piece)
	return len(piece), nil
}

func (s *Shape) countValues(piece []byte) {
	if !s.begun && len(piece) > 0 {
		s.begun, s.Values = true, 1
	}
	inString, escaped := s.inString, s.escaped
	for _, b := range piece {
		switch {
		case escaped:
			escaped = false
		case b == '"':
			inString = !inString
		case inString:
			escaped = b == '\\'
		case b == ',' || b == ':' || b == '[' || b == '{':
			s.Values++
		}
	}
	s.inString, s.escaped = inString, escaped
}

func (s *Shape) countStray(piece []byte) {
	if len(s.partial) > 0 {
		piece = append(s.partial, piece...)
	}
	end := WholeRunes(piece)
	if piece, s.partial = piece[:end], append([]byte(nil), piece[end:]...); utf8.Valid(piece) {
		return
	}
	for len(piece) > 0 {
		r, size := utf8.DecodeRune(piece)
		if piece = piece[size:]; r == utf8.RuneError && size == 1 {
			s.Stray++
		}
	}
}

// WholeRunes returns the length of text without a last character that has only begun.
func WholeRunes(text []byte) int {
	for i := len(text) - 1; i >= max(0, len(text)-utf8.UTFMax+1); i-- {
		if utf8.RuneStart(text[i]) && !utf8.FullRune(text[i:]) {
			return i
		}
	}
	return len(text)
}
