package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const passed = "passed"

// labInit is the lab machine's first process. It runs the script that its last argument names, gives its verdict
// on the second serial port, and ends the machine without a sync.
func labInit() {
	verdict := passed
	if err := errors.Join(mountRoot(), runScript(os.Args[len(os.Args)-1])); err != nil {
		verdict = err.Error()
	}
	if port, err := os.OpenFile("/dev/ttyS1", os.O_WRONLY, 0); err == nil {
		_, _ = fmt.Fprintln(port, verdict)
		_ = port.Close() // which waits until it is sent
	}
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // and so does this, for the console
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
}

func mountRoot() error {
	modules, _ := filepath.Glob("/modules/*")
	for _, path := range modules {
		module, err := os.ReadFile(path)
		if err := errors.Join(err, unix.InitModule(module, "")); err != nil {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	for _, m := range []struct {
		source, target, kind string
		flags                uintptr
	}{
		{"dev", "/dev", "devtmpfs", 0},
		{"/dev/vda", "/new", "ext4", unix.MS_RDONLY},
		{"/dev/vdb", "/new/mnt", "ext4", unix.MS_NOATIME},
		{"dev", "/new/dev", "devtmpfs", 0},
		{"proc", "/new/proc", "proc", 0},
		{"sys", "/new/sys", "sysfs", 0},
		{"debug", "/new/sys/kernel/debug", "debugfs", 0},
		{"cgroup", "/new/sys/fs/cgroup", "cgroup2", 0},
		{"/new/mnt/tmp", "/new/tmp", "", unix.MS_BIND}, // on a disk, as Debian 12 has it
	} {
		_ = os.Mkdir(m.target, 0o755)
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	if err := unix.Chmod("/new/tmp", 0o1777); err != nil {
		return fmt.Errorf("open /tmp to all: %w", err)
	}
	// The jailer cannot pivot out of an initramfs, so the disk becomes the real root.
	return errors.Join(os.Symlink("/proc/self/fd", "/dev/fd"), raiseLoopback(),
		unix.Chdir("/new"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/"))
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	request, errName := unix.NewIfreq("lo")
	if err := errors.Join(err, errName); err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

func runScript(path string) error {
	script, err := syscall.ForkExec("/bin/sh", []string{"sh", "-e", path}, &syscall.ProcAttr{Files: []uintptr{0, 1, 2}})
	for err == nil || err == unix.EINTR {
		var status unix.WaitStatus
		var pid int
		if pid, err = unix.Wait4(-1, &status, 0, nil); pid == script { // orphans are ours to reap too
			if status != 0 {
				return fmt.Errorf("the command exited with %d", status.ExitStatus())
			}
			return nil
		}
	}
	return err
}
