package gvisor

import (
	"bufio"
	"bytes"
	"compress/flate"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	checkpointFile  = "checkpoint.img"
	checkpointMagic = "gVisorSF"

	// storedChunk is small, since a restore must fault in several buffers of this size.
	storedChunk = 64 << 10
)

var errOtherFormat = errors.New("not a deflated checkpoint")

// inflateCheckpoint undoes the compression that Debian 12's runsc insists on, which would be much of every
// restore's work. The file stays valid, as deflate can hold plain blocks. One in another format is left alone.
//
// The format is the magic, a length of 8 bytes, metadata and their HMAC, then the size of a chunk
// in 4 bytes, and chunks. Each is a length of 4 bytes and a deflate stream of its own.
func inflateCheckpoint(path string) error {
	from, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = from.Close() }()
	to, err := os.Create(path + ".plain")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(to.Name()) }()
	plain := bufio.NewWriter(to)
	err = restate(plain, bufio.NewReader(from))
	if failed := errors.Join(plain.Flush(), to.Close()); failed != nil {
		return fmt.Errorf("inflate the checkpoint: %w", failed)
	} else if err != nil {
		return nil // runsc is the judge of what we cannot read
	}
	return os.Rename(to.Name(), path)
}

func restate(to io.Writer, from io.Reader) error {
	var head struct {
		Magic    [len(checkpointMagic)]byte
		Metadata int64
	}
	if binary.Read(from, binary.BigEndian, &head) != nil || string(head.Magic[:]) != checkpointMagic {
		return errOtherFormat
	}
	if err := binary.Write(to, binary.BigEndian, head); err != nil {
		return err
	}
	if _, err := io.CopyN(to, from, head.Metadata+sha256.Size); err != nil {
		return err
	}
	var chunkSize, length uint32
	if binary.Read(from, binary.BigEndian, &chunkSize) != nil || chunkSize == 0 || chunkSize%storedChunk != 0 {
		return errOtherFormat
	}
	if err := binary.Write(to, binary.BigEndian, uint32(storedChunk)); err != nil {
		return err
	}
	var content bytes.Buffer
	for {
		if err := binary.Read(from, binary.BigEndian, &length); err == io.EOF {
			return storeChunks(to, &content, 1)
		} else if err != nil {
			return err
		}
		chunk := flate.NewReader(io.LimitReader(from, int64(length)))
		if n, err := content.ReadFrom(io.LimitReader(chunk, int64(chunkSize)+1)); err != nil || n > int64(chunkSize) {
			return errOtherFormat
		}
		if err := storeChunks(to, &content, storedChunk); err != nil {
			return err
		}
	}
}

// storeChunks writes chunks while content holds at least so many bytes. runsc counts on all but the last being full.
func storeChunks(to io.Writer, content *bytes.Buffer, least int) error {
	var chunk bytes.Buffer
	for content.Len() >= least {
		chunk.Reset()
		blocks, _ := flate.NewWriter(&chunk, flate.NoCompression) // the level is valid, and a buffer takes every write
		_, _ = blocks.Write(content.Next(storedChunk))
		_ = blocks.Close()
		if _, err := to.Write(append(binary.BigEndian.AppendUint32(nil, uint32(chunk.Len())), chunk.Bytes()...)); err != nil {
			return err
		}
	}
	return nil
}
