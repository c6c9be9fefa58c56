// Package remote is the host's end of the guest protocol. It turns a stream to
// a guest agent into a sandbox.Sandbox, for every runtime, and trusts nothing
// that it reads.
package remote

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	// prepareTimeout covers a boot and the slowest preload, emulated, on a busy host.
	prepareTimeout = 20 * time.Minute
	startTimeout   = 5 * time.Minute
)

// Greet sends one Hello and waits for its answer. It closes stream if that takes too long.
func Greet(ctx context.Context, stream io.ReadWriteCloser, hello wire.Hello) (wire.Ready, error) {
	timeout, limit := prepareTimeout, uint32(wire.HostLimit+base64.StdEncoding.EncodedLen(wire.MaxBytecode))
	if hello.Start != nil {
		timeout, limit = startTimeout, wire.HostLimit
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	conn := wire.NewConn(stream, limit)
	var ready wire.Ready
	err := conn.SendMessage(hello)
	if err == nil {
		err = conn.ReceiveMessage(&ready)
	}
	switch {
	case ctx.Err() != nil:
		return ready, fmt.Errorf("the guest did not answer: %w", ctx.Err())
	case err != nil:
		return ready, fmt.Errorf("the guest did not answer: %w", err)
	case ready.BadEnvironment:
		return ready, &sandbox.BuildError{Reason: ready.Error}
	case ready.Error != "":
		return ready, errors.New("in the guest: " + ready.Error)
	}
	return ready, nil
}

// Prepare has a fresh guest warm itself for spec, and says what it found.
func Prepare(ctx context.Context, stream io.ReadWriteCloser, spec sandbox.Spec) (sandbox.Info, error) {
	info, _, err := PrepareTemplate(ctx, stream, spec, nil, "")
	return info, err
}

// PrepareTemplate is Prepare with the parts of wire.Environment and wire.Ready that only a namespace template has.
func PrepareTemplate(
	ctx context.Context, stream io.ReadWriteCloser, spec sandbox.Spec, bytecode []byte, scratchFolders string,
) (sandbox.Info, wire.Ready, error) {
	ready, err := Greet(ctx, stream, wire.Hello{Prepare: &wire.Environment{
		Workdir: spec.Workdir, User: spec.User, Env: spec.Env, Preload: spec.Preload, Programs: spec.Programs, Bytecode: bytecode,
		CPUs: spec.Limits.CPUs, Memory: spec.Limits.Memory, Disk: spec.Limits.Disk, Processes: spec.Limits.Processes,
		ScratchFolders: scratchFolders,
	}})
	info := sandbox.Info{CPUScale: 1, Python: ready.Python, Workdir: ready.Workdir, UID: ready.UID, GID: ready.GID}
	return info, ready, err
}

// Digest names the snapshot of spec on a runtime; machine is all else that it depends on.
func Digest(runtime string, spec sandbox.Spec, machine ...any) string {
	spec.Limits.Output, spec.Limits.Changes = 0, 0 // these are enforced on the host
	return cache.Digest(runtime, spec.Root.Digest(), spec, machine)
}

func newIdentity() *wire.Identity {
	identity := &wire.Identity{Entropy: make([]byte, 64), UnixNano: time.Now().UnixNano()}
	_, _ = rand.Read(identity.Entropy)
	return identity
}

// Connect gives a restored guest its identity and returns it as a sandbox.
// On failure it destroys machine.
func Connect(ctx context.Context, stream io.ReadWriteCloser, machine Machine, info sandbox.Info) (sandbox.Sandbox, error) {
	_, err := Greet(ctx, stream, wire.Hello{Start: newIdentity()})
	var session *yamux.Session
	if err == nil {
		session, err = yamux.Client(stream, wire.Multiplexing())
	}
	if err != nil {
		return nil, errors.Join(err, stream.Close(), machine.Destroy())
	}
	return &remote{connection: &connection{session: session, machine: machine, scale: info.CPUScale}}, nil
}
