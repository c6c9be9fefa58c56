package gvisor

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// checkpointOf lays content out as runsc does.
func checkpointOf(content []byte, chunkSize, level int) []byte {
	file := binary.BigEndian.AppendUint32([]byte(checkpointMagic+"\x00\x00\x00\x00\x00\x00\x00\x02{}"+strings.Repeat("#", 32)), uint32(chunkSize))
	for rest := bytes.NewBuffer(content); rest.Len() > 0; {
		var chunk bytes.Buffer
		w, _ := flate.NewWriter(&chunk, level)
		_, _ = w.Write(rest.Next(chunkSize))
		_ = w.Close()
		file = append(binary.BigEndian.AppendUint32(file, uint32(chunk.Len())), chunk.Bytes()...)
	}
	return file
}

func TestInflateCheckpoint(t *testing.T) {
	content := bytes.Repeat([]byte("some pages of memory"), 120_000)
	deflated := checkpointOf(content, 1<<20, flate.BestSpeed)
	cut, uncompressed := deflated[:len(deflated)-9], append(checkpointOf(nil, 1<<20, 0), content...)
	for name, c := range map[string]struct{ before, after []byte }{
		"deflated":         {deflated, checkpointOf(content, storedChunk, flate.NoCompression)},
		"cut short":        {cut, cut},
		"never compressed": {uncompressed, uncompressed},
		"another format":   {content, content},
	} {
		dir := t.TempDir()
		path := filepath.Join(dir, checkpointFile)
		if err := os.WriteFile(path, c.before, 0o644); err != nil {
			t.Fatal(err)
		}
		err := inflateCheckpoint(path)
		got, _ := os.ReadFile(path)
		if files, _ := os.ReadDir(dir); err != nil || !bytes.Equal(got, c.after) || len(files) != 1 {
			t.Errorf("%s: got %d bytes for %d, and the files %v: %v", name, len(got), len(c.after), files, err)
		}
	}
}
