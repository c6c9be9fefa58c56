package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
)

// farm is a `rollfarm serve` with default settings, and its own worker.
type farm struct {
	server     *exec.Cmd
	url, state string
}

func startFarm() (f *farm, err error) {
	f = new(farm)
	if f.state, err = os.MkdirTemp("", "bench"); err != nil {
		return nil, err
	}
	f.server = exec.Command(*program, "serve", "--listen", "127.0.0.1:0", "--state", f.state, "--runtime", *runtime, "--drain", "0")
	log, err := f.server.StderrPipe()
	if err = cmp.Or(err, f.server.Start()); err != nil {
		return nil, errors.Join(err, os.RemoveAll(f.state))
	}
	listening, said := regexp.MustCompile(`listening url=(\S+)`), ""
	for lines := bufio.NewScanner(log); lines.Scan(); said += lines.Text() + "\n" {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			f.url = match[1]
			return f, nil
		}
	}
	f.stop()
	return nil, fmt.Errorf("the server ended:\n%s", said)
}

func (f *farm) stop() {
	_ = f.server.Process.Signal(syscall.SIGTERM)
	_, _ = f.server.Wait(), os.RemoveAll(f.state)
}

func (f *farm) ask(method, path, body string, answer any) error {
	request, err := http.NewRequest(method, f.url+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	if response.StatusCode >= 300 {
		return fmt.Errorf("%s %s: %s", method, path, text)
	} else if err != nil || answer == nil {
		return err
	}
	return json.Unmarshal(text, answer)
}
