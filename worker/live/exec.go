package live

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

const (
	defaultTimeout = 10 * time.Minute
	// longestArgument is below what Linux takes as one.
	longestArgument = 120 << 10
	// maxArguments, with the variables' names and values, is above what Linux takes.
	maxArguments = 300_000
	// heartbeat keeps proxies from closing a quiet stream.
	heartbeat = 15 * time.Second
)

func checkCommandSize(body *budget.Body) error {
	if body.Values > maxArguments {
		return fmt.Errorf("it has more than %d arguments and variables; write them to a file", maxArguments)
	}
	return body.CheckText()
}

// command reads and checks the request's. It moves the input to disk, since the command may run for long.
func (c *call) command() (asked livewire.ExecRequest, command process.Command, err error) {
	if err := c.decodeIf(checkCommandSize, &asked); err != nil {
		return asked, command, err
	}
	defer c.letGo()
	size, hasNUL := 0, false
	texts := slices.Concat(asked.Argv, []string{asked.Command, asked.Cwd, asked.User})
	for name, value := range asked.Env {
		if texts = append(texts, name, value); name == "" || strings.Contains(name, "=") {
			return asked, command, livewire.Invalid.Errorf("env has the name %.100q; a name is not empty and has no =", name)
		}
	}
	for _, text := range texts {
		size, hasNUL = size+len(text), hasNUL || strings.ContainsRune(text, 0)
	}
	switch {
	case (asked.Command == "") == (len(asked.Argv) == 0):
		err = livewire.Invalid.Errorf("give either command, a string for the shell, or argv, a list")
	case hasNUL:
		err = livewire.Invalid.Errorf("the command holds a NUL character, which no program can be given; send such data as stdin")
	case size+len(texts) > 2*livewire.MaxCommand: // with room for its variables
		err = livewire.TooLarge.Errorf("the command is larger than 1 MiB; write it to a file, and run that")
	case asked.Stdin != "" && len(asked.StdinBase64) > 0:
		err = livewire.Invalid.Errorf("give stdin or stdin_base64, not both")
	case len(asked.Stdin)+len(asked.StdinBase64) > livewire.MaxStream:
		err = livewire.TooLarge.Errorf("stdin is larger than 64 MiB; write it to a file")
	case asked.MaxOutput < 0 || asked.MaxOutput > livewire.MaxStream:
		err = livewire.Invalid.Errorf("max_output is %d; give up to %d bytes, or stream the output", asked.MaxOutput, livewire.MaxStream)
	default:
		err = cmp.Or(asked.Timeout.Check("timeout"), checkEncoding(asked.Encoding))
	}
	if err != nil {
		return livewire.ExecRequest{}, command, err
	}
	command = process.Command{Argv: asked.Argv, Env: asked.Env, Dir: asked.Cwd, User: asked.User, KeepBackground: true}
	if asked.Command != "" {
		command.Argv = shellArgv(asked.Command)
	}
	if len(asked.Stdin)+len(asked.StdinBase64) > 0 {
		stdin := c.spool()
		_, err = stdin.Write(append(asked.StdinBase64, asked.Stdin...))
		command.Stdin, asked.Stdin, asked.StdinBase64 = stdin.Open(), "", nil
	}
	return asked, command, err
}

// shellArgv passes a long script in pieces, which the shell joins.
func shellArgv(script string) []string {
	const choose = `command -v bash >/dev/null && s=bash || { [ -x /bin/bash ] && s=/bin/bash; } || s=/bin/sh; c=$1; shift; exec "$s" -c "$c" "$s" "$@"`
	argv := []string{"/bin/sh", "-c", choose, "sh", script}
	if len(script) > longestArgument {
		join := `eval "set --; `
		for piece := range slices.Chunk([]rune(script), longestArgument/4) {
			argv = append(argv, string(piece))
			join += fmt.Sprintf("${%d}", len(argv)-5)
		}
		argv[4] = join + `"`
	}
	return argv
}

// timed runs a client's command. Its timeout is in real time, which is what the client waits in.
func (c *call) timed(asked livewire.ExecRequest, command process.Command) (outcome livewire.ExecOutcome, err error) {
	err = c.shared(c.ctx, func() error {
		ctx, cancel := context.WithTimeout(c.ctx, asked.Timeout.Or(defaultTimeout))
		defer cancel()
		began := time.Now()
		exit, err := c.runNow(ctx, command)
		if errors.Is(err, context.DeadlineExceeded) && c.ctx.Err() == nil {
			exit.Status, exit.Code, err = process.Timeout, codeKilled, nil
		}
		outcome = livewire.ExecOutcome{
			Status: string(exit.Status), ExitCode: exit.Code,
			WallMS: time.Since(began).Seconds() * 1000, CPUMS: exit.CPU.Seconds() * 1000,
		}
		return err
	})
	return outcome, err
}

func exec(c *call) error {
	asked, command, err := c.command()
	if err != nil {
		return err
	}
	limit := cmp.Or(asked.MaxOutput, min(c.live.Task().Environment.Limits.Output, livewire.MaxStream))
	stdout, stderr := excerpt.NewIn(c.spool(), limit), excerpt.NewIn(c.spool(), limit)
	command.Stdout, command.Stderr = stdout, stderr
	outcome, err := c.timed(asked, command)
	if err = cmp.Or(err, stdout.Err(), stderr.Err()); err != nil {
		return err
	}
	outcome.Truncated = stdout.Omitted()+stderr.Omitted() > 0
	return c.reply(http.StatusOK, struct {
		livewire.ExecOutcome
		Stdout any `json:"stdout"`
		Stderr any `json:"stderr"`
	}{outcome, encodeEnds(stdout, asked.Encoding), encodeEnds(stderr, asked.Encoding)})
}

func streamExec(c *call) error {
	asked, command, err := c.command()
	if err != nil {
		return err
	}
	c.w.Header().Set("Content-Type", "application/x-ndjson")
	control, lines := http.NewResponseController(c.w), json.NewEncoder(c.w)
	lines.SetEscapeHTML(false)
	var mu sync.Mutex
	// A write fails only when the client has gone, which ends the command too.
	send := func(event livewire.ExecEvent) {
		mu.Lock()
		defer mu.Unlock()
		_ = lines.Encode(event)
		_ = control.Flush()
	}
	_ = control.Flush()
	stdout := &pieces{encoding: asked.Encoding, send: func(text string) { send(livewire.ExecEvent{Stdout: text}) }}
	stderr := &pieces{encoding: asked.Encoding, send: func(text string) { send(livewire.ExecEvent{Stderr: text}) }}
	command.Stdout, command.Stderr = stdout, stderr

	ended := make(chan livewire.ExecEvent)
	go func() {
		outcome, err := c.timed(asked, command)
		stdout.flush()
		stderr.flush()
		if err != nil {
			ended <- livewire.ExecEvent{Error: livewire.AsFailure(c.explain(err))}
		} else {
			ended <- livewire.ExecEvent{Exit: &outcome}
		}
	}()
	for {
		select {
		case last := <-ended:
			if c.Context().Err() != nil {
				last = livewire.ExecEvent{Error: livewire.AsFailure(errStopped)}
			}
			send(last)
			return nil
		case <-time.After(heartbeat):
			send(livewire.ExecEvent{})
		}
	}
}
