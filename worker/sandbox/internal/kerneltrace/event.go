package kerneltrace

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// An event is these fields. An exec's are followed by the names on its program's
// path, from the last to the first and each ending in a zero, and then by its command line.
const (
	eventSerial = 0  // of the command
	eventTime   = 8  // by CLOCK_MONOTONIC
	eventKind   = 16 // one of those below
	eventPID    = 20 // the process that it happened in
	eventValue  = 24 // a fork's child, an exit's wait status, or the bytes of an exec's path
	eventFlags  = 28
	eventHeader = 32
)

const (
	kindFork = iota + 1
	kindExec
	kindExit
)

const (
	// flagCut says that a part of an exec's path or command line is missing.
	flagCut = 1 << iota
	flagDeleted
)

type event []byte

func (e event) field(offset int) uint32 { return binary.NativeEndian.Uint32(e[offset:]) }
func (e event) serial() uint64          { return binary.NativeEndian.Uint64(e[eventSerial:]) }
func (e event) time() time.Duration     { return time.Duration(binary.NativeEndian.Uint64(e[eventTime:])) }
func (e event) commandLine() []byte     { return e[eventHeader+e.field(eventValue):] }

// program spells the path as /proc/PID/exe does.
func (e event) program() string {
	names := bytes.Split(e[eventHeader:eventHeader+e.field(eventValue)], []byte{0})
	var path strings.Builder
	for _, name := range slices.Backward(names[:len(names)-1]) {
		path.WriteByte('/')
		path.Write(name)
	}
	if e.field(eventFlags)&flagDeleted != 0 {
		path.WriteString(" (deleted)")
	}
	return path.String()
}

// exitCode is the status, or 128 plus the signal.
func (e event) exitCode() int {
	status := unix.WaitStatus(e.field(eventValue))
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
