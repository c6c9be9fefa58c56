package lane

import (
	"io"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

// span is some bytes of a spool. Read it through scratch.Reread or scratch.ReadAll, since a call's items share some.
type span = *io.SectionReader

// charged is a spool whose bytes count toward the backlog.
type charged struct {
	*scratch.Spool
	tab *tab
}

func (c charged) add(write func(io.Writer) error) (span, error) {
	return c.Add(func(w io.Writer) error { return write(io.MultiWriter(c.tab, w)) })
}

func (c charged) addBytes(data []byte) (span, error) {
	return c.add(func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// Write only counts the bytes.
func (t *tab) Write(data []byte) (int, error) {
	if err := t.add(load{bytes: int64(len(data))}); err != nil {
		return 0, err
	}
	return len(data), nil
}

func (l *Lane) receive(t *tab, body io.Reader) (*budget.Body, error) {
	return budget.Receive(l.config.SpoolDir, io.TeeReader(body, t))
}
