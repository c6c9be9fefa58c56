package kernel

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/ulikunitz/xz"
)

var elfMagic = []byte("\x7fELF")

// toELF takes the kernel out of a bzImage. Firecracker boots only ELF files,
// and an emulated guest would spend seconds unpacking itself.
func toELF(image []byte) ([]byte, error) {
	// Offsets are from the kernel's Documentation/arch/x86/boot.rst.
	if len(image) > 0x250 && string(image[0x202:0x206]) == "HdrS" {
		start := (int(image[0x1f1])+1)*512 + int(binary.LittleEndian.Uint32(image[0x248:]))
		end := start + int(binary.LittleEndian.Uint32(image[0x24c:]))
		if end > len(image) || end-start < 8 {
			return nil, errors.New("the kernel image is cut short")
		}
		// The payload ends with its unpacked size, which only gzip expects there.
		payload, err := decompress(image[start:end])
		if err != nil {
			return nil, err
		}
		image = make([]byte, binary.LittleEndian.Uint32(image[end-4:]))
		if _, err := io.ReadFull(payload, image); err != nil {
			return nil, err
		}
	}
	if !bytes.HasPrefix(image, elfMagic) {
		return nil, errors.New("not an x86 kernel: expected a vmlinux, or a bzImage packed with gzip, xz, lz4 or zstd")
	}
	return image, nil
}

// decompress passes on what it does not recognise.
func decompress(data []byte) (io.Reader, error) {
	r := bytes.NewReader(data)
	switch string(data[:min(2, len(data))]) {
	case "\x1f\x8b":
		return gzip.NewReader(r)
	case "\xfd7":
		return xz.NewReader(r)
	case "\x02\x21":
		return lz4.NewReader(r), nil
	case "\x28\xb5":
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
	}
	return r, nil
}
