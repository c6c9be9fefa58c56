package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

// A snapshot records these paths. They are relative, and each VMM runs in a
// folder of its own, so the same names lead every fork to its own files.
const (
	imageName  = "image"
	kernelName = "kernel"
	initrdName = "initrd"
	vsockName  = "vsock"
	apiName    = "api"
)

// A restored machine has links to shared files under the snapshot's own names, so it saves under these.
const (
	savedMemory = "saved-memory"
	savedState  = "saved-state"
)

// maxCPUs is the most that Firecracker's API accepts.
const maxCPUs = 32

type vmm struct {
	host                     *host.Host
	program, jailer, version string
}

func (v *vmm) Describe(context.Context) vm.Traits {
	return vm.Traits{
		Name: name, Version: v.version, Emulated: vm.OuterCalibration() > 0, MaxCPUs: maxCPUs,
		Modules: []string{"vmw_vsock_virtio_transport"},
	}
}

// Each SDK call below is given our context, in place of the SDK's own half-second timeout.

func (v *vmm) Boot(ctx context.Context, config vm.Config) (vm.Instance, error) {
	m, err := v.start(ctx, config, map[string]string{imageName: config.Image, kernelName: config.Kernel, initrdName: config.Initrd})
	if err != nil {
		return nil, err
	}
	if err = m.configure(ctx, config); err == nil {
		err = m.dialGuest(ctx)
	}
	if err != nil {
		return nil, m.Explain(errors.Join(err, m.Destroy()))
	}
	return m, nil
}

func (m *machine) configure(ctx context.Context, config vm.Config) error {
	_, err := m.api.PutMachineConfiguration(ctx,
		&models.MachineConfiguration{VcpuCount: new(int64(config.CPUs)), MemSizeMib: new(config.Memory >> 20)},
		func(p *ops.PutMachineConfigurationParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	_, err = m.api.PutGuestBootSource(ctx,
		&models.BootSource{KernelImagePath: new(kernelName), InitrdPath: initrdName, BootArgs: vm.KernelArguments + " reboot=k ROLLFARM_VM=vsock"},
		func(p *ops.PutGuestBootSourceParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	for _, file := range []string{imageName, vm.ScratchFile} {
		drive := &models.Drive{DriveID: &file, PathOnHost: &file, IsRootDevice: new(false), IsReadOnly: new(file == imageName)}
		if file == vm.ScratchFile && config.DiskRate > 0 {
			drive.RateLimiter = &models.RateLimiter{Bandwidth: &models.TokenBucket{Size: new(max(1, config.DiskRate/10)), RefillTime: new(int64(100))}}
		}
		if _, err := m.api.PutGuestDriveByID(ctx, file, drive, func(p *ops.PutGuestDriveByIDParams) { p.SetContext(ctx) }); err != nil {
			return err
		}
	}
	_, err = m.api.PutGuestVsock(ctx, &models.Vsock{GuestCid: new(int64(3)), UdsPath: new(vsockName)},
		func(p *ops.PutGuestVsockParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	_, err = m.api.CreateSyncAction(ctx, &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)},
		func(p *ops.CreateSyncActionParams) { p.SetContext(ctx) })
	return err
}

// Restore has Firecracker map the memory file privately, so forks share the pages that they do not write.
func (v *vmm) Restore(ctx context.Context, config vm.Config) (vm.Instance, error) {
	m, err := v.start(ctx, config, map[string]string{
		imageName:     config.Image,
		vm.MemoryFile: filepath.Join(config.Dir, vm.MemoryFile),
		vm.StateFile:  filepath.Join(config.Dir, vm.StateFile),
	})
	if err != nil {
		return nil, err
	}
	m.tracksWrites = config.Live
	_, err = m.api.LoadSnapshot(ctx,
		&models.SnapshotLoadParams{MemFilePath: new(vm.MemoryFile), SnapshotPath: new(vm.StateFile), ResumeVM: true, EnableDiffSnapshots: m.tracksWrites},
		func(p *ops.LoadSnapshotParams) { p.SetContext(ctx) })
	if err == nil {
		err = m.dialGuest(ctx)
	}
	if err != nil {
		return nil, m.Explain(errors.Join(err, m.Destroy()))
	}
	return m, nil
}

func (m *machine) Save(ctx context.Context, dir string) error {
	host.CloseFiles(m.stream)
	_, err := m.api.PatchVM(ctx, &models.VM{State: new(models.VMStatePaused)}, func(p *ops.PatchVMParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	params := &models.SnapshotCreateParams{MemFilePath: new(savedMemory), SnapshotPath: new(savedState)}
	if m.tracksWrites {
		// Given a memory file that exists, Firecracker writes just the changed pages into it.
		params.SnapshotType = models.SnapshotCreateParamsSnapshotTypeDiff
		if err := m.lend(filepath.Join(dir, vm.MemoryFile), savedMemory); err != nil {
			return err
		}
	}
	if _, err = m.api.CreateSnapshot(ctx, params, func(p *ops.CreateSnapshotParams) { p.SetContext(ctx) }); err != nil {
		return err
	}
	m.Kill()
	for name, file := range map[string]string{savedMemory: vm.MemoryFile, savedState: vm.StateFile, vm.ScratchFile: vm.ScratchFile} {
		if err := m.takeBack(name, filepath.Join(dir, file)); err != nil {
			return err
		}
	}
	return nil
}

// lend moves a file to where the VMM can write it.
func (m *machine) lend(path, name string) error {
	if m.uid != 0 {
		if err := os.Chown(path, m.uid, m.uid); err != nil {
			return err
		}
	}
	return os.Rename(path, filepath.Join(m.dir, name))
}

// takeBack moves a file out of a dead VMM's folder. Every jailed fork must read it, and none may write it.
func (m *machine) takeBack(name, path string) error {
	if err := os.Rename(filepath.Join(m.dir, name), path); err != nil {
		return err
	}
	// A guest that has taken over its VMM could leave a link to a file of the host's.
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		return errors.Join(fmt.Errorf("the VMM left no regular file as %s", name), err)
	}
	return errors.Join(os.Chown(path, os.Geteuid(), os.Getegid()), os.Chmod(path, 0o644))
}
