package orchestrator

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"slices"
	"sort"
)

const (
	cursorVersion = 1
	maxCursor     = 4 << 20
)

// ErrCursor marks a cursor that the job's stream did not give.
var ErrCursor = errors.New("the cursor is damaged, or is another job's; pass the last one as it came, or none to start over")

// delivered names the rows that a reader has had, by generation. A position in the log
// would not do: rows leave the log for parts, and a retry takes some out of those.
type delivered map[int64]runs

// runs is a set of indexes, as sorted runs from a first to a last that do not touch.
type runs [][2]int64

func (r runs) find(index int64) int {
	return sort.Search(len(r), func(i int) bool { return r[i][1] >= index })
}

func (r runs) covers(first, last int64) bool {
	i := r.find(first)
	return i < len(r) && r[i][0] <= first && r[i][1] >= last
}

func (r runs) with(index int64) runs {
	switch i := r.find(index - 1); {
	case i == len(r) || r[i][0] > index+1:
		return slices.Insert(r, i, [2]int64{index, index})
	case r[i][1] >= index:
		r[i][0] = min(r[i][0], index)
	case i+1 < len(r) && r[i+1][0] == index+1:
		r[i][1] = r[i+1][1]
		return slices.Delete(r, i+1, i+2)
	default:
		r[i][1] = index
	}
	return r
}

func (d delivered) encode(job string) string {
	data := append([]byte{cursorVersion}, job...)
	for _, generation := range slices.Sorted(maps.Keys(d)) {
		data = binary.AppendUvarint(binary.AppendUvarint(data, uint64(generation)), uint64(len(d[generation])))
		var last int64
		for _, run := range d[generation] {
			data = binary.AppendUvarint(binary.AppendUvarint(data, uint64(run[0]-last)), uint64(run[1]-run[0]))
			last = run[1]
		}
	}
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.HuffmanOnly)
	_, _ = w.Write(data)
	_ = w.Close()
	return base64.RawURLEncoding.EncodeToString(packed.Bytes())
}

func decodeCursor(cursor string, job Job) (delivered, error) {
	d := delivered{}
	if cursor == "" {
		return d, nil
	}
	packed, _ := base64.RawURLEncoding.DecodeString(cursor)
	data, err := io.ReadAll(io.LimitReader(flate.NewReader(bytes.NewReader(packed)), maxCursor))
	data, sound := bytes.CutPrefix(data, append([]byte{cursorVersion}, job.ID...))
	next := func(most int64) int64 {
		n, size := binary.Uvarint(data)
		if sound = sound && size > 0 && most >= 0 && n <= uint64(most); !sound {
			return 0
		}
		data = data[size:]
		return int64(n)
	}
	for sound && len(data) > 0 {
		generation, last := next(job.Generation), int64(0)
		for range next(int64(len(data))) {
			first := last + next(job.Rollouts-1-last)
			last = first + next(job.Rollouts-1-first)
			d[generation] = append(d[generation], [2]int64{first, last})
		}
	}
	if err != nil || !sound {
		return nil, ErrCursor
	}
	return d, nil
}
