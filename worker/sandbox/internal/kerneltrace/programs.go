package kerneltrace

import (
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

// account is what the kernel keeps for a followed cgroup.
type account struct {
	Serial uint64
	// Lost is set once an event has found no room.
	Lost uint64
	// Held counts its bytes in the ring since it last had none there, and Last is where they end.
	Held, Last uint64
}

const (
	accountSerial = 8 * iota
	accountLost
	accountHeld
	accountLast
)

const (
	// maxPathSteps counts the names and the mounts on a program's path.
	maxPathSteps = 48
	maxPath      = 2048 // a power of two
	maxName      = unix.NAME_MAX + 1
	scratchSize  = eventHeader + 2*maxPath + process.MaxArgv
)

// These registers keep their values across calls.
const (
	cursor = asm.R6 // the tracepoint's arguments at first, then any kernel address
	owner  = asm.R7 // the account
	record = asm.R8 // the event
	count  = asm.R9 // its size, once that is known
)

// Places on the stack.
const (
	slotRead = -8 * (iota + 1)
	slotMemory
	slotMount
	slotEvent = slotMount - eventHeader
)

type code = asm.Instructions

// assembler writes the three programs.
type assembler struct {
	layout
	accounts, ring, scratch *ebpf.Map
}

// fork leaves out threads. The kernel calls it before the child first runs.
func (a *assembler) fork() code {
	return slices.Concat(
		a.filter(), onStack(), begin(kindFork),
		code{asm.LoadMem(cursor, cursor, 8, asm.DWord)},
		a.read(count, cursor, "task_struct.tgid", asm.Word),
		a.read(asm.R0, cursor, "task_struct.pid", asm.Word),
		code{asm.JNE.Reg(asm.R0, count, "done"), asm.StoreMem(record, eventValue, count, asm.Word), asm.Mov.Imm(count, eventHeader)},
		a.send(),
	)
}

// exit speaks only for a process's last thread. The kernel calls it before any wait returns.
func (a *assembler) exit() code {
	return slices.Concat(
		a.filter(), onStack(), begin(kindExit),
		code{asm.LoadMem(cursor, cursor, 0, asm.DWord)},
		a.read(count, cursor, "task_struct.signal", asm.DWord),
		a.read(asm.R0, count, "signal_struct.live", asm.Word),
		code{asm.JNE.Imm(asm.R0, 0, "done")},
		a.read(asm.R0, count, "signal_struct.group_exit_code", asm.Word),
		code{asm.JNE.Imm(asm.R0, 0, "status")},
		a.read(asm.R0, cursor, "task_struct.exit_code", asm.Word),
		code{asm.StoreMem(record, eventValue, asm.R0, asm.Word).WithSymbol("status"), asm.Mov.Imm(count, eventHeader)},
		a.send(),
	)
}

// exec runs before the new program's first instruction, which therefore cannot have changed its arguments.
func (a *assembler) exec() code {
	return slices.Concat(
		a.filter(),
		code{asm.Mov.Imm(asm.R0, 0)}, lookUp(a.scratch, record), begin(kindExec),
		code{asm.LoadMem(cursor, cursor, 0, asm.DWord)},
		a.read(cursor, cursor, "task_struct.mm", asm.DWord),
		code{asm.StoreMem(asm.RFP, slotMemory, cursor, asm.DWord)},
		a.read(cursor, cursor, "mm_struct.exe_file", asm.DWord),
		a.path(), a.commandLine(), a.send(),
	)
}

// path climbs from the file at cursor to the root of its mounts. The bytes written are counted in
// the event and not in a register, where the verifier would try each value that they could have.
func (a *assembler) path() code {
	inner := a.offset("mount.mnt")
	mount := code{asm.LoadMem(asm.R3, asm.RFP, slotMount, asm.DWord)}
	return slices.Concat(
		a.read(asm.R0, cursor, "file.f_path.mnt", asm.DWord),
		code{asm.Sub.Imm(asm.R0, inner), asm.StoreMem(asm.RFP, slotMount, asm.R0, asm.DWord)},
		a.read(cursor, cursor, "file.f_path.dentry", asm.DWord),
		a.read(asm.R0, cursor, "dentry.d_hash.pprev", asm.DWord),
		code{asm.JNE.Imm(asm.R0, 0, "climb")}, raise(flagDeleted),
		code{asm.Mov.Imm(count, 0).WithSymbol("climb")},

		code{asm.JGE.Imm(count, maxPathSteps, "cut path").WithSymbol("step"), asm.Add.Imm(count, 1)},
		mount, a.read(asm.R0, asm.R3, "mount.mnt.mnt_root", asm.DWord),
		code{asm.JNE.Reg(asm.R0, cursor, "name")},
		mount, a.read(cursor, asm.R3, "mount.mnt_mountpoint", asm.DWord),
		mount, a.read(asm.R0, asm.R3, "mount.mnt_parent", asm.DWord),
		mount, code{asm.JEq.Reg(asm.R0, asm.R3, "arguments"), asm.StoreMem(asm.RFP, slotMount, asm.R0, asm.DWord), asm.Ja.Label("step")},

		labelled("name", a.read(asm.R3, cursor, "dentry.d_name.name", asm.DWord)),
		code{
			asm.LoadMem(asm.R1, record, eventValue, asm.Word), asm.JGE.Imm(asm.R1, maxPath, "cut path"),
			asm.Add.Reg(asm.R1, record), asm.Add.Imm(asm.R1, eventHeader), asm.Mov.Imm(asm.R2, maxName),
			asm.FnProbeReadKernelStr.Call(), asm.JSLE.Imm(asm.R0, 0, "cut path"),
			asm.LoadMem(asm.R1, record, eventValue, asm.Word), asm.Add.Reg(asm.R1, asm.R0), asm.StoreMem(record, eventValue, asm.R1, asm.Word),
		},
		a.read(asm.R0, cursor, "dentry.d_parent", asm.DWord),
		code{asm.JEq.Reg(asm.R0, cursor, "arguments"), asm.Mov.Reg(cursor, asm.R0), asm.Ja.Label("step")}, // a memfd is its own parent
		labelled("cut path", raise(flagCut)),
	)
}

func (a *assembler) commandLine() code {
	return slices.Concat(
		code{asm.LoadMem(cursor, asm.RFP, slotMemory, asm.DWord).WithSymbol("arguments")},
		a.read(count, cursor, "mm_struct.arg_end", asm.DWord),
		a.read(asm.R3, cursor, "mm_struct.arg_start", asm.DWord),
		code{
			asm.Sub.Reg(count, asm.R3), asm.JLE.Imm(count, process.MaxArgv, "copy"), asm.Mov.Imm(count, process.MaxArgv),
			asm.LoadMem(cursor, record, eventValue, asm.Word).WithSymbol("copy"), asm.And.Imm(cursor, 2*maxPath-1), asm.Add.Imm(cursor, eventHeader),
			asm.Mov.Reg(asm.R1, record), asm.Add.Reg(asm.R1, cursor), asm.Mov.Reg(asm.R2, count),
			asm.FnProbeReadUser.Call(), asm.JEq.Imm(asm.R0, 0, "copied"), asm.Mov.Imm(count, 0),
		},
		raise(flagCut),
		code{asm.Add.Reg(count, cursor).WithSymbol("copied")},
	)
}

// filter ends the program for every process that is not in a followed cgroup, before anything is read of it.
func (a *assembler) filter() code {
	return slices.Concat(code{asm.Mov.Reg(cursor, asm.R1), asm.FnGetCurrentCgroupId.Call()}, lookUp(a.accounts, owner))
}

// send lets a cgroup hold no more of the ring than is still free, so floods always
// leave room for the others. It wakes the worker only once there is much to read.
func (a *assembler) send() code {
	const unread, consumed, produced = 0, 2, 3 // what bpf_ringbuf_query can tell
	query := func(what int32) code {
		return code{asm.LoadMapPtr(asm.R1, a.ring.FD()), asm.Mov.Imm(asm.R2, what), asm.FnRingbufQuery.Call()}
	}
	return slices.Concat(
		query(consumed),
		code{
			asm.LoadMem(asm.R1, owner, accountLast, asm.DWord), asm.JLT.Reg(asm.R0, asm.R1, "weigh"),
			asm.Mov.Imm(asm.R1, 0), asm.StoreMem(owner, accountHeld, asm.R1, asm.DWord),
		},
		labelled("weigh", query(unread)),
		code{
			asm.LoadMem(asm.R1, owner, accountHeld, asm.DWord), asm.Add.Reg(asm.R1, asm.R0), asm.JGE.Imm(asm.R1, ringSize, "lost"),
			asm.Mov.Imm(asm.R4, unix.BPF_RB_NO_WAKEUP), asm.JLT.Imm(asm.R0, wakeAt, "write"), asm.Mov.Imm(asm.R4, unix.BPF_RB_FORCE_WAKEUP),
			asm.LoadMapPtr(asm.R1, a.ring.FD()).WithSymbol("write"), asm.Mov.Reg(asm.R2, record), asm.Mov.Reg(asm.R3, count),
			asm.FnRingbufOutput.Call(), asm.JNE.Imm(asm.R0, 0, "lost"),
			asm.Add.Imm(count, unix.BPF_RINGBUF_HDR_SZ), asm.AddAtomic.Mem(owner, count, asm.DWord, accountHeld),
		},
		query(produced),
		code{
			asm.StoreMem(owner, accountLast, asm.R0, asm.DWord), asm.Ja.Label("done"),
			asm.StoreImm(owner, accountLost, 1, asm.Word).WithSymbol("lost"),
			asm.Mov.Imm(asm.R0, 0).WithSymbol("done"), asm.Return(),
		},
	)
}

// read loads a field of the kernel's struct at from.
func (a *assembler) read(to, from asm.Register, field string, size asm.Size) code {
	return code{
		asm.Mov.Reg(asm.R3, from), asm.Add.Imm(asm.R3, a.offset(field)),
		asm.Mov.Reg(asm.R1, asm.RFP), asm.Add.Imm(asm.R1, slotRead), asm.Mov.Imm(asm.R2, int32(size.Sizeof())),
		asm.FnProbeReadKernel.Call(), asm.LoadMem(to, asm.RFP, slotRead, size),
	}
}

// lookUp finds the key in R0, or ends the program.
func lookUp(table *ebpf.Map, to asm.Register) code {
	return code{
		asm.StoreMem(asm.RFP, slotRead, asm.R0, asm.DWord),
		asm.LoadMapPtr(asm.R1, table.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, slotRead),
		asm.FnMapLookupElem.Call(), asm.JEq.Imm(asm.R0, 0, "done"), asm.Mov.Reg(to, asm.R0),
	}
}

func onStack() code { return code{asm.Mov.Reg(record, asm.RFP), asm.Add.Imm(record, slotEvent)} }

func begin(kind int64) code {
	return code{
		asm.LoadMem(asm.R0, owner, accountSerial, asm.DWord), asm.StoreMem(record, eventSerial, asm.R0, asm.DWord),
		asm.FnKtimeGetNs.Call(), asm.StoreMem(record, eventTime, asm.R0, asm.DWord),
		asm.FnGetCurrentPidTgid.Call(), asm.RSh.Imm(asm.R0, 32), asm.StoreMem(record, eventPID, asm.R0, asm.Word),
		asm.StoreImm(record, eventKind, kind, asm.Word), asm.StoreImm(record, eventValue, 0, asm.Word), asm.StoreImm(record, eventFlags, 0, asm.Word),
	}
}

func raise(flag int32) code {
	return code{asm.LoadMem(asm.R0, record, eventFlags, asm.Word), asm.Or.Imm(asm.R0, flag), asm.StoreMem(record, eventFlags, asm.R0, asm.Word)}
}

func labelled(label string, c code) code {
	c[0] = c[0].WithSymbol(label)
	return c
}
