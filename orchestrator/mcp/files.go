package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net/url"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/internal/livewire"
)

const (
	maxRead    = 32 << 10
	maxEntries = 500
)

type readArguments struct {
	Target
	Path   string `json:"path" jsonschema:"Absolute, or relative to the environment's workdir."`
	Offset int64  `json:"offset,omitempty" jsonschema:"The byte to start at."`
}

type content struct {
	Content    string `json:"content"`
	Encoding   string `json:"encoding" jsonschema:"text or base64."`
	NextOffset int64  `json:"next_offset,omitempty"`
}

func (s *session) readFile(ctx context.Context, in readArguments) (out content, err error) {
	if err := in.check(); err != nil {
		return out, err
	}
	route := fmt.Sprintf("GET %s/file?path=%s&offset=%d&length=%d", in.path(), url.QueryEscape(in.Path), in.Offset, maxRead+1)
	data, err := s.send(ctx, route, "", nil)
	if len(data) > maxRead {
		end := maxRead
		for end > maxRead-utf8.UTFMax && !utf8.RuneStart(data[end]) {
			end--
		}
		data, out.NextOffset = data[:end], in.Offset+int64(end)
	}
	if out.Content, out.Encoding = string(data), "text"; !utf8.Valid(data) || bytes.ContainsRune(data, 0) {
		out.Content, out.Encoding = base64.StdEncoding.EncodeToString(data), livewire.Base64
	}
	return out, err
}

type writeArguments struct {
	Target
	Path     string `json:"path" jsonschema:"Absolute, or relative to the environment's workdir."`
	Content  string `json:"content" jsonschema:"All that the file is to hold."`
	Encoding string `json:"encoding,omitempty" jsonschema:"How content is written: text (the default) or base64."`
}

type written struct {
	Bytes int `json:"bytes"`
}

func (s *session) writeFile(ctx context.Context, in writeArguments) (_ written, err error) {
	data := []byte(in.Content)
	switch in.Encoding {
	case "", "text":
	case livewire.Base64:
		if data, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			err = fmt.Errorf("content is not base64 (%w); mend it, or leave encoding out to write text", err)
		}
	default:
		err = fmt.Errorf("encoding is %.40q; give text or base64", in.Encoding)
	}
	if err = cmp.Or(err, in.check()); err == nil {
		_, err = s.send(ctx, "PUT "+in.path()+"/file?path="+url.QueryEscape(in.Path), "application/octet-stream", data)
	}
	return written{len(data)}, err
}

type listArguments struct {
	Target
	Path string `json:"path,omitempty" jsonschema:"Absolute, or relative to the environment's workdir, which is the default."`
}

func (s *session) listFiles(ctx context.Context, in listArguments) (list livewire.Directory, err error) {
	err = in.call(ctx, s, "GET", "/directory?path="+url.QueryEscape(cmp.Or(in.Path, ".")), nil, &list)
	if len(list.Entries) > maxEntries {
		list.Entries, list.Truncated = list.Entries[:maxEntries], true
	}
	return list, err
}
