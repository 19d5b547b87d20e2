package qemu

import (
	"fmt"
	"strconv"

	"aenv/runtime"
	"aenv/runtime/internal/plugin"
	"aenv/runtime/internal/vmm"
	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

// emulatedCPU is all that the emulator offers, less the features that only
// slow it down.
const emulatedCPU = "max,la57=off,erms=off,fsrm=off,svm=off,smap=off,mpx=off,pku=off,pks=off"

// model must change whenever machineArgs changes what a capture holds.
func (q *qemu) model() string {
	accelerator := "tcg"
	if q.kvm {
		accelerator = "kvm"
	}
	return "microvm/1 " + accelerator + " rtc serial virtio-blk virtio-net"
}

// machineArgs describes the same hardware for a boot and for a restore.
func (q *qemu) machineArgs(spec runtime.Spec) []string {
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-machine", "microvm,memory-backend=ram,acpi=on,rtc=on,pit=off,pic=off,ioapic2=off," +
			"x-option-roms=off,auto-kernel-cmdline=off,suppress-vmdesc=on",
		"-bios", "qboot.rom",
		"-smp", strconv.Itoa(spec.CPUs),
		"-m", strconv.Itoa(spec.MemoryMiB),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,mem-path=%s,size=%dM,share=off,merge=off,dump=off", plugin.Memory, spec.MemoryMiB),
		"-chardev", "socket,id=qmp,fd=3,server=on,wait=off", "-mon", "chardev=qmp,mode=control",
		"-chardev", "file,id=console,append=on,path=" + vmm.Console, "-serial", "chardev:console",
		"-global", "apic-common.vapic=off",
		"-global", "virtio-mmio.force-legacy=off",
		// A restored guest starts by itself, and does not announce its address.
		"-global", "migration.store-global-state=off",
		"-global", "migration.announce-rounds=0",
	}
	if q.kvm {
		args = append(args, "-accel", "kvm", "-cpu", "host,vmx=off,svm=off")
	} else {
		args = append(args, "-accel", "tcg,tb-size=256", "-cpu", emulatedCPU)
	}
	for i := range spec.Disks {
		disk := plugin.Disk(i)
		args = append(args,
			"-drive", fmt.Sprintf("if=none,id=%s,file=%[1]s,format=raw,cache=writeback,file.locking=off,werror=report,rerror=report", disk),
			// Given no geometry, QEMU would read the disk to guess one.
			"-device", "virtio-blk-device,cyls=16383,heads=16,secs=63,drive="+disk)
	}
	return append(args,
		"-netdev", "tap,id=net,script=no,downscript=no,ifname="+network.Tap,
		"-device", "virtio-net-device,netdev=net,guest_announce=off,mac="+addr.GuestMAC)
}

func (q *qemu) kernelArgs() string {
	args := plugin.KernelArgs + " reboot=t"
	if !q.kvm {
		// The guest could not measure its clock on a busy host, and an emulated
		// CPU does not speculate.
		args += fmt.Sprintf(" tsc_early_khz=%d tsc=reliable mitigations=off", q.tscKHz)
		// QEMU 7.2 emulates cmpxchg16b with wrong flags, which panics the kernel now
		// and then. Programs still see the feature.
		args += " clearcpuid=cx16"
	}
	return args
}
