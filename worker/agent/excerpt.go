package agent

import "fmt"

// excerpt keeps the start and the end of what is written to it, size bytes in all.
type excerpt struct {
	size       int
	head, tail []byte
	written    int64
}

func (e *excerpt) Write(p []byte) (int, error) {
	e.written += int64(len(p))
	n := min(len(p), e.size/2-len(e.head))
	e.head, e.tail = append(e.head, p[:n]...), append(e.tail, p[n:]...)
	e.tail = e.tail[max(0, len(e.tail)-(e.size-e.size/2)):]
	return len(p), nil
}

func (e *excerpt) String() string {
	if lost := e.written - int64(len(e.head)+len(e.tail)); lost > 0 {
		return fmt.Sprintf("%s\n[%d bytes left out]\n%s", e.head, lost, e.tail)
	}
	return string(e.head) + string(e.tail)
}
