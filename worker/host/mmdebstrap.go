package host

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"syscall"
)

// FindMmdebstrap returns its path, or how to get it.
func FindMmdebstrap() (string, error) {
	path, err := FindTool("mmdebstrap")
	if err != nil {
		return "", fmt.Errorf("%w, and it builds Debian images and fetches the guest kernel; to mend it: sudo apt-get install mmdebstrap debian-archive-keyring", err)
	}
	return path, nil
}

// Mmdebstrap runs Debian's installer of root filesystems, and shows its steps.
func (h *Host) Mmdebstrap(ctx context.Context, stdout io.Writer, args ...string) error {
	path, err := FindMmdebstrap()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, path, append([]string{`--aptopt=Acquire::Retries "3"`}, args...)...)
	// Asked nicely, it removes its temporary root.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	steps := &stepWriter{notice: h.Notice}
	cmd.Stdout, cmd.Stderr = stdout, steps
	if err := h.Run(cmd); err != nil {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		return fmt.Errorf("mmdebstrap: %w\n%s", err, bytes.TrimSpace(steps.log.text))
	}
	return nil
}

// stepWriter picks out lines such as "I: installing essential packages...".
type stepWriter struct {
	notice  func(string)
	log     tail
	partial []byte
}

func (w *stepWriter) Write(p []byte) (int, error) {
	w.partial = append(w.partial, p...)
	for {
		line, rest, ok := bytes.Cut(w.partial, []byte("\n"))
		if !ok {
			return w.log.Write(p)
		}
		if step, ok := bytes.CutPrefix(line, []byte("I: ")); ok && bytes.HasSuffix(step, []byte("...")) {
			w.notice("  " + string(step))
		}
		w.partial = rest
	}
}
