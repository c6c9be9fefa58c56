package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// runInLab boots a read-only Debian root, with a disk at /mnt that holds the
// checkout's programs and a cache with what cannot be fetched from inside.
func runInLab(ctx context.Context, h *host.Host, runtime string, programs, commands []string) error {
	linux, err := kernel.Source{}.Open(ctx, h)
	if err != nil {
		return err
	}
	images := &image.Store{Host: h}
	guestImage, err := images.Open(ctx, tasks.Image{})
	if err != nil {
		return err
	}
	labImage, err := images.Open(ctx, workertest.FullImage())
	if err != nil {
		return err
	}
	path := func(name string) string { return filepath.Join(h.RunDir, name) }
	prelude := fmt.Sprintf(`export PATH=/mnt/repo/bin:/usr/sbin:/usr/bin HOME=/tmp
ulimit -n 1048576
export ROLLFARM_TEST_HOME=/mnt/home ROLLFARM_GUEST=/mnt/repo/bin/rollfarm-guest
export ROLLFARM_TEST_RUNTIME=%s ROLLFARM_OUTER_CALIBRATION=%v
cd /mnt/repo
`, runtime, wire.TimeCalibration())
	var scripts []string
	for _, command := range commands {
		scripts = append(scripts, prelude+command+"\n")
	}
	err = errors.Join(
		writeInitramfs(path("initrd"), linux),
		writeRootDisk(ctx, path("root"), labImage),
		writeWorkDisk(ctx, h, path("work"), scripts, map[string][]string{
			"repo":       {"e2e", "examples"},
			"repo/bin":   append(programs, *bin+"/."),
			"shared":     {"../shared/data"},
			"tmp":        nil,
			"home/cache": {guestImage.CacheDir(), labImage.CacheDir(), filepath.Dir(linux.Path)},
		}),
	)
	if err != nil {
		return err
	}
	for i := range scripts {
		if err := boot(ctx, h, linux, "/mnt/"+scriptName(i)); err != nil {
			return err
		}
	}
	return nil
}

func scriptName(boot int) string { return fmt.Sprint("run-", boot) }

// boot runs one script of the disks in h.RunDir.
func boot(ctx context.Context, h *host.Host, linux *kernel.Kernel, script string) error {
	path := func(name string) string { return filepath.Join(h.RunDir, name) }
	core, err := lastCore()
	if err != nil {
		return err
	}
	// One CPU: with two, the lab's kernel crashed under QEMU 7.2 while VMs came and went.
	// One core of the host: QEMU's AMD-V changes the CPU's pending interrupts without a lock, so
	// one that its timer thread raises on another core at that moment is lost, and the lab hangs.
	qemu := exec.CommandContext(ctx, "taskset", "--cpu-list", strconv.Itoa(core), "qemu-system-x86_64",
		"-nodefaults", "-display", "none", "-no-reboot", "-accel", "tcg", "-M", "q35", "-cpu", "max,la57=off,erms=off,fsrm=off", "-smp", "1", "-m", *memory,
		"-kernel", linux.Path, "-initrd", path("initrd"),
		"-append", "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off no_timer_check tsc=reliable nowatchdog -- "+script,
		"-drive", "if=virtio,format=raw,readonly=on,file="+path("root"), "-drive", "if=virtio,format=raw,cache=unsafe,file="+path("work"),
		"-chardev", "file,id=console,path=/dev/stdout", "-serial", "chardev:console", "-serial", "file:"+path("verdict"))
	qemu.Stdout = struct{ io.Writer }{os.Stdout} // a pipe, which QEMU cannot truncate
	if err := h.Run(qemu); err != nil {
		return fmt.Errorf("run the lab machine: %w", err)
	}
	verdict, _ := os.ReadFile(path("verdict"))
	if said := strings.TrimSpace(string(verdict)); said != passed {
		return fmt.Errorf("FAILED: the lab machine's last word was %q", said)
	}
	return nil
}

// lastCore is the highest that this process may use.
func lastCore() (core int, err error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return 0, fmt.Errorf("list this host's cores: %w", err)
	}
	for ; allowed.Count() > 1 || !allowed.IsSet(core); core++ {
		allowed.Clear(core)
	}
	return core, nil
}

func writeInitramfs(path string, linux *kernel.Kernel) error {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	archive, err := linux.Initramfs(map[string][]byte{"init": self}, []string{"virtio_pci", "virtio_blk", "kvm_amd", "overlay", "loop"})
	if err != nil {
		return err
	}
	return os.WriteFile(path, archive, 0o644)
}

func writeRootDisk(ctx context.Context, path string, root *image.Image) error {
	disk, err := os.Create(path)
	if err != nil {
		return err
	}
	tar, fill := io.Pipe()
	go func() { fill.CloseWithError(root.WriteTar(ctx, fill)) }()
	return errors.Join(tar2ext4.ConvertTarToExt4(tar, disk), tar.Close(), disk.Close())
}

// writeWorkDisk copies each list of paths, where they exist, into its folder.
func writeWorkDisk(ctx context.Context, h *host.Host, path string, scripts []string, contents map[string][]string) error {
	stage := path + ".stage"
	for folder, sources := range contents {
		if err := os.MkdirAll(filepath.Join(stage, folder), 0o755); err != nil {
			return err
		}
		for _, source := range sources {
			if _, err := os.Stat(source); err != nil {
				continue
			}
			if err := h.Run(exec.CommandContext(ctx, "cp", "-RL", "--no-preserve=ownership", source, filepath.Join(stage, folder))); err != nil {
				return err
			}
		}
	}
	mke2fs, err := host.FindTool("mke2fs")
	for i, script := range scripts {
		err = errors.Join(err, os.WriteFile(filepath.Join(stage, scriptName(i)), []byte(script), 0o644))
	}
	if err != nil {
		return err
	}
	features := "^metadata_csum"
	if len(scripts) == 1 { // only a disk that is mounted again needs its journal
		features += ",^has_journal"
	}
	err = h.Run(exec.CommandContext(ctx, mke2fs, "-q", "-t", "ext4", "-O", features, "-d", stage, path, "24G"))
	return errors.Join(err, exec.Command("chmod", "-R", "u+w", stage).Run(), os.RemoveAll(stage))
}
