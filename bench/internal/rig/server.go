package rig

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/internal/client"
)

// Server is a `rollfarm serve` on loopback, and a client of it.
type Server struct {
	*client.Client
	cmd   *exec.Cmd
	start time.Time
}

// Serve starts a server with these flags and new state below scratch, and returns once it listens.
func Serve(ctx context.Context, scratch string, flags ...string) (*Server, error) {
	state, err := os.MkdirTemp(scratch, "state")
	if err != nil {
		return nil, err
	}
	args := append([]string{"serve", "--listen", "127.0.0.1:0", "--state", state, "--log-format", "json", "--drain", "0"}, flags...)
	s := &Server{cmd: Command(ctx, *Program, args...), start: time.Now()}
	log, err := s.cmd.StderrPipe()
	if err == nil {
		err = s.cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	said := ""
	for lines := bufio.NewScanner(log); lines.Scan(); said += lines.Text() + "\n" {
		var line struct{ Msg, URL string }
		if json.Unmarshal(lines.Bytes(), &line) != nil || line.Msg != "listening" {
			continue
		}
		go func() { _, _ = io.Copy(io.Discard, log) }()
		if s.Client, err = client.New(line.URL, "", ""); err == nil {
			return s, nil
		}
		break
	}
	_, stopped := s.Stop()
	return nil, errors.Join(fmt.Errorf("the server did not start:\n%s", said), err, stopped)
}

// Stop ends the server, and says what it cost.
func (s *Server) Stop() (Usage, error) {
	_ = s.cmd.Process.Signal(syscall.SIGTERM) // if it has ended already, Wait says why
	if err := s.cmd.Wait(); err != nil {
		return Usage{}, fmt.Errorf("the server: %w", err)
	}
	return usageOf(s.cmd.ProcessState, s.start), nil
}
