package datasets

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/tasks"
)

// drain puts every row through every format. Faults must have a position, and metadata must be JSON.
func drain(t *testing.T, records recordReader, err error) (rows int) {
	for err == nil || errors.As(err, new(*badRecord)) {
		var r *record
		if r, err = records.next(); err != nil {
			continue
		}
		if rest := r.rest(); r.err == nil && rest != "" && !json.Valid([]byte(rest)) {
			t.Fatalf("metadata is not JSON: %s", rest)
		}
		for _, f := range formats {
			f.draft(r)
		}
		for _, key := range []string{"prompt", "cases", "tests", "expected"} {
			cellValue(r, key, key)
		}
		rows++
	}
	if !errors.Is(err, io.EOF) && !errors.As(err, new(*tasks.InputError)) {
		t.Fatalf("an error without a position: %v", err)
	}
	return rows
}

func FuzzJSONRows(f *testing.F) {
	f.Add([]byte(`{"question": "q", "input_output": "{\"fn_name\": \"f\", \"inputs\": [[1], \"2\"], \"outputs\": [NaN, [[]]]}"}` + "\n{}"))
	f.Add([]byte(`{"data": [{"public_tests": {"input": ["a"], "output": [1]}, "time_limit": {"seconds": 1}, "cases": {}},]}`))
	f.Add([]byte(`{"a": {"test_list": ["assert f(1)"], "test_patch": "+++ \"b/a.py\""}, "b": {"prompt": [{"role": -Infinity}]}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		records, err := openJSON("f", func() (*bufio.Reader, error) { return bufio.NewReader(bytes.NewReader(data)), nil }, columnSet{}.add("question"))
		drain(t, records, err)
	})
}

func FuzzCSVRows(f *testing.F) {
	f.Add([]byte("sep=;\r\nTitle\r\n;prompt;test_list\r\n0;\"a\"\"\nb\";['x' \"\\n\"]\r\n"))
	f.Add([]byte("prompt, cases\n1.0, \"{'input': ['1'], 'output': [None]}\""))
	f.Fuzz(func(t *testing.T, data []byte) {
		records, err := openCSV("f", bufio.NewReader(bytes.NewReader(data)), columnSet{}.add("prompt"))
		drain(t, records, err)
	})
}

func FuzzCanonicalJSONKeepsItsMeaning(f *testing.F) {
	f.Add([]byte(`{"b": [1, {}, [], "\u00e9\\\"]"], "a": {"": null}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var before, after any
		if _, err := checkJSON(data); err != nil || json.Unmarshal(data, &before) != nil {
			return
		}
		out, err := appendCanonical(nil, bytes.TrimSpace(data))
		if err == nil && (json.Unmarshal(out, &after) != nil || !reflect.DeepEqual(before, after)) {
			t.Fatalf("%s became %s", data, out)
		}
	})
}

func smallParquet(t testing.TB) []byte {
	type nested struct {
		Prompt string    `parquet:"prompt,dict"`
		Grid   [][]int32 `parquet:"grid,list"`
		Note   *string   `parquet:"note,optional,snappy"`
	}
	var file bytes.Buffer
	if err := parquet.Write(&file, []nested{{"a", [][]int32{{1, 2}, {}}, nil}, {"a", nil, new("b")}}); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func drainParquet(t *testing.T, dir string, data []byte) int {
	path := filepath.Join(dir, "f")
	if err := os.WriteFile(path, append([]byte("PAR1"), data[min(4, len(data)):]...), 0o644); err != nil {
		t.Fatal(err)
	}
	s, err := openSource(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = s.file.Close() }()
	records, err := s.openParquet()
	return drain(t, records, err)
}

func FuzzParquetRows(f *testing.F) {
	f.Add(smallParquet(f))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, data []byte) { drainParquet(t, dir, data) })
}

func TestDamagedParquetIsRefused(t *testing.T) {
	whole, dir, random := smallParquet(t), t.TempDir(), rand.New(rand.NewPCG(1, 1))
	if rows := drainParquet(t, dir, whole); rows != 2 {
		t.Fatalf("the whole file has %d rows", rows)
	}
	for i := range whole {
		if rows := drainParquet(t, dir, whole[:i]); rows != 0 {
			t.Errorf("cut at %d, it has %d rows", i, rows)
		}
		for _, damage := range [][]byte{{byte(random.Uint32())}, {0xfc, 0xff, 0xff, 0xff, 0x07}} {
			damaged := bytes.Clone(whole)
			copy(damaged[i:], damage)
			drainParquet(t, dir, damaged)
		}
	}
}
