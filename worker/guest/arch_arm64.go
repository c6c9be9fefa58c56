package guest

import "golang.org/x/sys/unix"

const auditArch = unix.AUDIT_ARCH_AARCH64

var deniedArchCalls []uint32

func thirdArgument(r *unix.PtraceRegs) *uint64 { return &r.Regs[2] }
