package firecracker

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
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

type vmm struct {
	host                     *host.Host
	program, jailer, version string
}

func (v *vmm) Describe(context.Context) vm.Traits {
	return vm.Traits{Name: name, Version: v.version, Emulated: vm.OuterCalibration() > 0, Modules: []string{"vmw_vsock_virtio_transport"}}
}

// Each SDK call below is given our context, in place of the SDK's own half-second timeout.

func (v *vmm) Boot(ctx context.Context, config vm.Config) (vm.Template, error) {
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
	return &template{m, config.Dir}, nil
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

func (v *vmm) Start(ctx context.Context, config vm.Config) (vm.Blank, error) {
	m, err := v.start(ctx, config, map[string]string{
		imageName:     config.Image,
		vm.MemoryFile: filepath.Join(config.Dir, vm.MemoryFile),
		vm.StateFile:  filepath.Join(config.Dir, vm.StateFile),
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Restore has Firecracker map the memory file privately, so forks share the pages that they do not write.
func (m *machine) Restore(ctx context.Context) error {
	_, err := m.api.LoadSnapshot(ctx, &models.SnapshotLoadParams{MemFilePath: new(vm.MemoryFile), SnapshotPath: new(vm.StateFile), ResumeVM: true},
		func(p *ops.LoadSnapshotParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	return m.dialGuest(ctx)
}

// template is a booted machine, and the folder that its snapshot goes to.
type template struct {
	*machine
	snapshotDir string
}

func (t *template) Save(ctx context.Context) error {
	host.CloseFiles(t.stream)
	_, err := t.api.PatchVM(ctx, &models.VM{State: sdk.String(models.VMStatePaused)}, func(p *ops.PatchVMParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	_, err = t.api.CreateSnapshot(ctx, &models.SnapshotCreateParams{MemFilePath: new(vm.MemoryFile), SnapshotPath: new(vm.StateFile)},
		func(p *ops.CreateSnapshotParams) { p.SetContext(ctx) })
	if err != nil {
		return err
	}
	t.Kill()
	for _, file := range []string{vm.MemoryFile, vm.StateFile, vm.ScratchFile} {
		// Every jailed fork must read these, and none may write them.
		path := filepath.Join(t.snapshotDir, file)
		if err := errors.Join(os.Rename(filepath.Join(t.dir, file), path), os.Lchown(path, os.Geteuid(), os.Getegid()), os.Chmod(path, 0o644)); err != nil {
			return err
		}
	}
	return nil
}
