package jsonio

import (
	"bytes"
	"encoding/json"
	"io"
	"math/rand/v2"
	"reflect"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

var awkward = []string{"a", "<", "&", "\x00", `"`, `\`, `\u003c`, "\n", " ", "é", "\u2028", "😀", "\xff", "\xe2\x80"}

// fill gives v random content, of which some is too large for one piece.
func fill(random *rand.Rand, v reflect.Value, depth int) {
	text := func() string {
		unit := awkward[random.IntN(len(awkward))] + awkward[random.IntN(len(awkward))]
		return strings.Repeat(unit, []int{0, 1, 1, 2, 3, 5, 8, pieceSize}[random.IntN(8)])
	}
	switch {
	case depth > 0 && random.IntN(3) == 0 || depth > 5 || !v.CanSet():
	case v.Type() == reflect.TypeFor[time.Time]():
		v.Set(reflect.ValueOf(time.Unix(random.Int64N(1<<31), 0)))
	case v.Type() == rawMessageType:
		raw, _ := json.MarshalIndent(map[string]string{text(): text()}, "", " ")
		v.SetBytes(bytes.ReplaceAll(raw, []byte("é"), []byte("<\u2028")))
	case v.Kind() == reflect.String:
		v.SetString(text())
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.CanInt():
		v.SetInt(random.Int64N(100))
	case v.CanFloat():
		v.SetFloat(random.NormFloat64())
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(random, v.Elem(), depth+1)
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			fill(random, v.Field(i), depth+1)
		}
	case v.Type() == reflect.TypeFor[[]byte]():
		v.SetBytes([]byte(text()))
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), random.IntN(3), 3))
		for i := range v.Len() {
			fill(random, v.Index(i), depth+1)
		}
	case v.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range random.IntN(3) {
			value := reflect.New(v.Type().Elem()).Elem()
			fill(random, value, depth+1)
			v.SetMapIndex(reflect.ValueOf(text()), value)
		}
	}
}

// Plans' digests and graders' seeds depend on this.
func TestEncodingIsThatOfTheStandardLibrary(t *testing.T) {
	for seed := range uint64(40) {
		var value struct {
			tasks.Task
			Rows   []tasks.Result
			Agent  *tasks.Agent    `json:"agent,omitempty"`
			Raw    json.RawMessage `json:"raw,omitzero"`
			Hidden string          `json:"-"`
		}
		fill(rand.New(rand.NewPCG(seed, 0)), reflect.ValueOf(&value).Elem(), 0)
		want, err := json.Marshal(value)
		var got bytes.Buffer
		if failed := EncodeEscaped(&got, value); err != nil || failed != nil || !bytes.Equal(got.Bytes(), want) {
			t.Fatalf("seed %d: %v, %v, and %d bytes for %d", seed, err, failed, got.Len(), len(want))
		}
		plain, err := Marshal(value)
		got.Reset()
		if json.HTMLEscape(&got, plain); err != nil || !bytes.Equal(got.Bytes(), want) {
			t.Fatalf("seed %d: Marshal differs: %v", seed, err)
		}
	}
}

func TestBulkIsNeverInMemory(t *testing.T) {
	race := debug.BuildSetting{Key: "-race", Value: "true"}
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, race) {
		t.Skip("under -race, a sync.Pool drops buffers on purpose, so allocations say nothing")
	}
	const size = 8 << 20
	nuls := make([]byte, size)
	value := []any{string(nuls), nuls, Text{bytes.NewReader(nuls)}, Binary{bytes.NewReader(nuls)}}
	largest := largestWrite(0)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	err := Encode(&largest, value)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || largest > 16*pieceSize || allocated > 12*size {
		t.Errorf("%v; wrote %d bytes at once, and allocated %d", err, largest, allocated)
	}
	if Encode(io.Discard, Text{iotest.ErrReader(io.ErrUnexpectedEOF)}) == nil ||
		Encode(io.Discard, json.RawMessage(nuls)) == nil {
		t.Error("a reader's failure, or invalid JSON, went unnoticed")
	}
}

type largestWrite int

func (l *largestWrite) Write(data []byte) (int, error) {
	*l = max(*l, largestWrite(len(data)))
	return len(data), nil
}

func FuzzReaders(f *testing.F) {
	for _, seed := range []string{`{"a":[1,2,{"b":"\u003c\\u003e\"],"}],"c":[]}`, "\"é\xff\xe2\x80😀\"",
		`"\u0026\\\u003e\u003`, ""} {
		f.Add([]byte(seed), uint8(1))
	}
	f.Fuzz(func(t *testing.T, text []byte, step uint8) {
		var shape Shape
		for piece := range slices.Chunk(append(slices.Clip(text), ' '), int(step)+1) {
			_, _ = shape.Write(piece)
		}
		stray := int64(0)
		for i, r := range string(text) {
			if r == utf8.RuneError && !bytes.HasPrefix(text[i:], []byte("\uFFFD")) {
				stray++
			}
		}
		if shape.Stray != stray {
			t.Errorf("counted %d stray bytes of %d", shape.Stray, stray)
		}
		reader := NewUnescaper(iotest.OneByteReader(bytes.NewReader(text)))
		plain, err := io.ReadAll(iotest.HalfReader(reader))
		if err != nil || reader.Offset != int64(len(text)) {
			t.Errorf("read %d of %d bytes: %v", reader.Offset, len(text), err)
		}
		var want, got any
		if json.Unmarshal(text, &want) != nil {
			return
		}
		if err := json.Unmarshal(plain, &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("unescaped, it is %s: %v", plain, err)
		}
		values := int64(0)
		for tokens := json.NewDecoder(bytes.NewReader(text)); ; {
			token, err := tokens.Token()
			if err != nil {
				break
			} else if token != json.Delim(']') && token != json.Delim('}') {
				values++
			}
		}
		if shape.Values < values || shape.Values > 2*values {
			t.Errorf("counted %d values of %d", shape.Values, values)
		}
	})
}
