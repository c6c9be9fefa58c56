package datasets

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
	"github.com/pierrec/lz4/v4"
)

// The Parquet library allocates whatever a file says that it needs, and running out
// of memory cannot be recovered from. So sizes are checked here before it sees them.

const (
	maxFooter     = 64 << 20
	maxPage       = 1 << 30
	maxPageValues = 1 << 26
	// Dictionaries make Parquet far smaller than gzip does.
	maxParquetRatio = 2000
)

var errParquetInflation = beyondBound{fmt.Errorf("it unpacks to over %d GiB and %d times its size; if that is right, save it as JSON Lines",
	freeInflation>>30, maxParquetRatio)}

func checkFooter(file io.ReaderAt, size int64) error {
	tail := make([]byte, 8)
	if _, err := file.ReadAt(tail, size-8); err != nil || string(tail[4:]) != "PAR1" {
		return errors.New("it has no footer")
	}
	length := int64(binary.LittleEndian.Uint32(tail))
	if length > size-8 {
		return errors.New("its footer is larger than the file")
	} else if length > maxFooter {
		return beyondBound{fmt.Errorf("its footer is larger than %d MiB; write it with fewer row groups", maxFooter>>20)}
	}
	var footer format.FileMetaData
	if _, err := readThrift(file, size-8-length, length, &footer); err != nil {
		return err
	}
	if len(footer.Schema) > maxColumns {
		return beyondBound{fmt.Errorf("it has more than %d columns; leave out those that are not needed", maxColumns)}
	}
	var open []int32 // how many children each enclosing group still has
	for _, element := range footer.Schema {
		if element.NumChildren.V < 0 || int(element.NumChildren.V) >= len(footer.Schema) || element.TypeLength.V > maxRow {
			return errors.New("its schema has impossible sizes")
		}
		if open = append(open, element.NumChildren.V); len(open) > maxNesting {
			return beyondBound{errNesting}
		}
		for len(open) > 0 && open[len(open)-1] == 0 {
			open = open[:len(open)-1]
		}
		if len(open) > 0 {
			open[len(open)-1]--
		}
	}
	return nil
}

// checkPages walks the pages of a column chunk, and returns whether each data page is empty.
func (p *parquetRows) checkPages(chunk *format.ColumnMetaData) (empty []bool, err error) {
	offset := chunk.DataPageOffset
	if chunk.DictionaryPageOffset != 0 {
		offset = chunk.DictionaryPageOffset
	}
	if offset < 0 || chunk.TotalCompressedSize < 0 || chunk.TotalCompressedSize > p.size-offset {
		return nil, errors.New("a column lies outside the file")
	}
	for end := offset + chunk.TotalCompressedSize; offset < end; {
		var header format.PageHeader
		length, err := readThrift(p.source, offset, end-offset, &header)
		if err != nil {
			return nil, err
		}
		offset += length
		packed, size, v2 := int64(header.CompressedPageSize), int64(header.UncompressedPageSize), header.DataPageHeaderV2
		levels := int64(v2.V.DefinitionLevelsByteLength) + int64(v2.V.RepetitionLevelsByteLength) // which are not compressed
		values := max(header.DataPageHeader.V.NumValues, v2.V.NumValues, header.DictionaryPageHeader.V.NumValues)
		switch p.unpacked += size; {
		case levels < 0 || packed < levels || size < levels || packed > end-offset:
			return nil, errors.New("a page lies outside its column")
		case size > maxPage || values > maxPageValues:
			return nil, beyondBound{fmt.Errorf("a page has more than %d GiB or %d values; write it with smaller row groups", maxPage>>30, maxPageValues)}
		case p.unpacked > max(freeInflation, maxParquetRatio*p.size):
			return nil, errParquetInflation
		case packed > levels && (!v2.Valid || !v2.V.IsCompressed.Valid || v2.V.IsCompressed.V):
			if err := checkUnpacked(chunk.Codec, io.NewSectionReader(p.source, offset+levels, packed-levels), size-levels); err != nil {
				return nil, err
			}
		}
		if offset += packed; header.Type != format.DictionaryPage {
			empty = append(empty, values == 0)
		}
	}
	return empty, nil
}

// checkUnpacked makes sure that a page is no larger than it says.
func checkUnpacked(codec format.CompressionCodec, packed *io.SectionReader, size int64) (err error) {
	var stream io.Reader
	var found uint64
	switch codec {
	case format.Uncompressed:
	case format.Snappy:
		found, err = binary.ReadUvarint(bufio.NewReaderSize(packed, 16))
	case format.Gzip:
		stream, err = gzip.NewReader(packed)
	case format.Brotli:
		stream = brotli.NewReader(packed)
	case format.Zstd:
		decoder, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(1<<27))
		if err != nil {
			return err
		}
		defer decoder.Close()
		stream = decoder
	case format.Lz4Raw:
		var block []byte
		if block, err = io.ReadAll(packed); err == nil && size > 0 {
			_, err = lz4.UncompressBlock(block, make([]byte, size))
		}
	default:
		return beyondBound{fmt.Errorf("it is compressed with %s; write it with snappy or zstd", codec)}
	}
	if stream != nil && err == nil {
		var n int64
		n, err = io.Copy(io.Discard, io.LimitReader(stream, size+1))
		found = uint64(n)
	}
	if err == nil && found > uint64(size) {
		return errors.New("a page is larger than its header says")
	}
	return err
}

// readThrift decodes the struct at offset, once every list and string in it is seen to be there, and returns its length.
func readThrift(file io.ReaderAt, offset, limit int64, into any) (int64, error) {
	var seen bytes.Buffer
	r := bufio.NewReader(io.TeeReader(io.NewSectionReader(file, offset, min(limit, maxFooter)), &seen))
	if err := skipThrift(r, thrift.STRUCT, 0); err != nil {
		return 0, fmt.Errorf("its metadata cannot be read: %v", err)
	}
	data := seen.Bytes()[:seen.Len()-r.Buffered()]
	return int64(len(data)), thrift.Unmarshal(new(thrift.CompactProtocol), data, into)
}

// skipThrift passes over a value of Thrift's compact protocol.
func skipThrift(r *bufio.Reader, kind thrift.Type, depth int) (err error) {
	if depth > 32 {
		return errors.New("it nests too deep")
	}
	var n uint64
	switch kind {
	case thrift.TRUE, thrift.FALSE, thrift.I8:
		_, err = r.ReadByte()
	case thrift.I16, thrift.I32, thrift.I64:
		_, err = binary.ReadUvarint(r)
	case thrift.DOUBLE:
		_, err = r.Discard(8)
	case thrift.BINARY:
		if n, err = binary.ReadUvarint(r); err == nil {
			_, err = r.Discard(int(min(n, maxFooter+1)))
		}
	case thrift.LIST, thrift.SET:
		var header byte
		if header, err = r.ReadByte(); header>>4 == 0xf {
			n, err = binary.ReadUvarint(r)
		} else {
			n = uint64(header >> 4)
		}
		if n > 1<<20 {
			return errors.New("a list is too long")
		}
		for ; n > 0 && err == nil; n-- {
			err = skipThrift(r, thrift.Type(header&0xf), depth+1)
		}
	case thrift.STRUCT:
		for err == nil {
			var header byte
			if header, err = r.ReadByte(); header == 0 {
				break
			} else if header>>4 == 0 {
				_, err = binary.ReadUvarint(r)
			}
			// A field's header holds its value if that is a bool.
			if field := thrift.Type(header & 0xf); err == nil && field != thrift.TRUE && field != thrift.FALSE {
				err = skipThrift(r, field, depth+1)
			}
		}
	default:
		err = fmt.Errorf("unknown type %d", kind)
	}
	return err
}
