package egress

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/url"
	"slices"
	"strings"
)

// redactor holds the spellings in which a server may echo a key. It overwrites
// them with as many stars, so that lengths stay right.
type redactor [][]byte

func newRedactor(key string) (r redactor) {
	if key == "" {
		return nil
	}
	key = withoutScheme(key)
	quoted, _ := json.Marshal(key)
	spellings := []string{
		key, url.QueryEscape(key), url.PathEscape(key), string(quoted[1 : len(quoted)-1]), strings.ReplaceAll(key, "/", `\/`),
		base64.RawStdEncoding.EncodeToString([]byte(key)), base64.RawStdEncoding.EncodeToString([]byte("Bearer " + key)),
	}
	slices.Sort(spellings)
	for _, spelling := range slices.Compact(spellings) {
		r = append(r, []byte(spelling))
	}
	return r
}

// newBodyRedactor spares a key that could turn up in ordinary text, such as EMPTY:
// stars in a model's code would change its reward.
func newBodyRedactor(key string) redactor {
	const inWords = "-_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	if bare := withoutScheme(key); len(bare) < 8 || len(bare) < 16 && strings.Trim(bare, inWords) == "" {
		return nil
	}
	return newRedactor(key)
}

// withoutScheme turns "Token abc" into "abc".
func withoutScheme(key string) string { return key[strings.LastIndexByte(key, ' ')+1:] }

// overwrite returns how many bytes at the end of data could begin a key.
func (r redactor) overwrite(data []byte) (unsure int) {
	for _, key := range r {
		for rest := data; ; {
			i := bytes.Index(rest, key)
			if i < 0 {
				break
			}
			copy(rest[i:], bytes.Repeat([]byte("*"), len(key)))
			rest = rest[i+len(key):]
		}
	}
	for _, key := range r {
		for n := min(len(key)-1, len(data)); n > unsure; n-- {
			if bytes.HasSuffix(data, key[:n]) {
				unsure = n
			}
		}
	}
	return unsure
}

func (r redactor) text(s string) string {
	data := []byte(s)
	r.overwrite(data)
	return string(data)
}

// inName allows for the case that a header's name loses.
func (r redactor) inName(name string) bool {
	return slices.ContainsFunc(r, func(key []byte) bool { return strings.Contains(strings.ToLower(name), strings.ToLower(string(key))) })
}

// copy passes on each piece as it arrives, except for an end that could begin a
// key. It returns only an error of the reader's.
func (r redactor) copy(write func([]byte) error, from io.Reader) error {
	var held []byte
	piece := make([]byte, 16<<10)
	for {
		n, err := from.Read(piece)
		held = append(held, piece[:n]...)
		sure := len(held) - r.overwrite(held)
		if err == io.EOF {
			sure = len(held)
		}
		if sure > 0 && write(held[:sure]) != nil || err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		held = append(held[:0], held[sure:]...)
	}
}
