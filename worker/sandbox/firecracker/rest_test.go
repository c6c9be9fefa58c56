package firecracker

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

func TestEvictedProgramLeavesMemoryAndRunsOn(t *testing.T) {
	dir := t.TempDir()
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil || disk.Type == unix.TMPFS_MAGIC || os.Geteuid() != 0 {
		t.Skip("only root can evict another process's pages, and only to a disk")
	}
	original, err := os.ReadFile("/bin/bash")
	if err != nil {
		t.Fatal(err)
	}
	copied := filepath.Join(dir, "bash")
	if err := os.WriteFile(copied, original, 0o755); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), copied, "-c", `while read line; do echo "$line"; done`)
	input, _ := cmd.StdinPipe()
	output, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = input.Close(), cmd.Wait() }()
	lines := bufio.NewScanner(output)
	echoes := func(word string) {
		t.Helper()
		if _, _ = fmt.Fprintln(input, word); !lines.Scan() || lines.Text() != word {
			t.Fatalf("it answered %q to %q", lines.Text(), word)
		}
	}
	resident := func() int {
		process, _ := procfs.NewProc(cmd.Process.Pid)
		memory, err := process.ProcSMapsRollup()
		if err != nil {
			t.Fatal(err)
		}
		return int(memory.Rss)
	}

	echoes("before")
	before := resident()
	if err := evictProgram(cmd.Process.Pid); err != nil {
		t.Fatal(err)
	}
	if freed := before - resident(); freed < len(original)/4 {
		t.Errorf("%d bytes of a program of %d left memory", freed, len(original))
	}
	echoes("after")
}
