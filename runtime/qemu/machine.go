package qemu

import (
	"fmt"
	"strings"

	"aenv/runtime"
	"aenv/runtime/internal/plugin"
	"aenv/runtime/internal/vmm"
	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

const (
	// emulatedCPU is all that the emulator offers, less the features that only
	// slow it down.
	emulatedCPU = "max,la57=off,erms=off,fsrm=off,svm=off,smap=off,mpx=off,pku=off,pks=off"
	// translatedMiB bounds the emulator's translated code.
	translatedMiB = 256
	// configName is the FIFO at which a started QEMU waits for its machine.
	configName = "config"
	// maxDevices is what the machine has room for. The balloon gives way to the last disk.
	maxDevices = 8
)

// model must change whenever args or hardware change what a capture holds.
func (q *qemu) model() string {
	accelerator := "tcg"
	if q.kvm {
		accelerator = "kvm"
	}
	return "microvm/2 " + accelerator + " rtc serial virtio-blk virtio-net virtio-balloon"
}

// overhead is the memory that QEMU may use beside its guest's.
func (q *qemu) overhead() int64 {
	if q.kvm {
		return 192 << 20
	}
	return (192 + 2*translatedMiB) << 20
}

// args are what all machines share.
func (q *qemu) args() []string {
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,memory-backend=ram,acpi=on,rtc=on,pit=off,pic=off,ioapic2=off," +
			"x-option-roms=off,auto-kernel-cmdline=off,suppress-vmdesc=on",
		"-bios", "qboot.rom",
		"-chardev", "socket,id=qmp,fd=3,server=on,wait=off", "-mon", "chardev=qmp,mode=control",
		"-chardev", "file,id=console,append=on,path=" + vmm.Console, "-serial", "chardev:console",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + network.Tap,
		"-global", "apic-common.vapic=off",
		"-global", "virtio-mmio.force-legacy=off",
		// A restored guest starts by itself, and does not announce its address.
		"-global", "migration.store-global-state=off",
		"-global", "migration.announce-rounds=0",
	}
	if q.kvm {
		return append(args, "-accel", "kvm", "-cpu", "host,vmx=off,svm=off")
	}
	return append(args, "-accel", fmt.Sprint("tcg,tb-size=", translatedMiB), "-cpu", emulatedCPU)
}

// hardware describes the rest of a machine, as a file for -readconfig.
func hardware(spec runtime.Spec) string {
	var config strings.Builder
	section := func(name, settings string, args ...any) {
		fmt.Fprintf(&config, "[%s]\n", name)
		for setting := range strings.FieldsSeq(fmt.Sprintf(settings, args...)) {
			key, value, _ := strings.Cut(setting, "=")
			fmt.Fprintf(&config, "%s = %q\n", key, value)
		}
	}
	section("smp-opts", "cpus=%d", spec.CPUs)
	section("memory", "size=%dM", spec.MemoryMiB)
	section(`object "ram"`, "qom-type=memory-backend-file mem-path=%s size=%dM share=off merge=off dump=off", plugin.Memory, spec.MemoryMiB)
	disks := plugin.Drives(spec)
	for _, disk := range disks {
		section(fmt.Sprintf("drive %q", disk), "if=none file=%s format=raw cache=writeback file.locking=off werror=report rerror=report readonly=%s",
			disk, map[bool]string{true: "on", false: "off"}[disk == plugin.Modules])
		// Given no geometry, QEMU would read the disk to guess one. Discarding and
		// zeroing would need fallocate.
		section("device", "driver=virtio-blk-device drive=%s cyls=16383 heads=16 secs=63 discard=off write-zeroes=off", disk)
	}
	section("device", "driver=virtio-net-device netdev=net guest_announce=off mac=%s", addr.GuestMAC)
	if len(disks)+1 < maxDevices {
		section("device", "driver=virtio-balloon-device free-page-reporting=on")
	}
	return config.String()
}

func (q *qemu) kernelArgs(spec runtime.Spec, kernel runtime.Kernel) string {
	args := plugin.KernelArgs(spec, kernel) + " reboot=t"
	if !q.kvm {
		// The guest could not measure its clock on a busy host, and an emulated
		// CPU does not speculate.
		args += fmt.Sprintf(" tsc_early_khz=%d tsc=reliable mitigations=off", q.tscKHz)
		// QEMU 7.2 emulates cmpxchg16b with wrong flags, which panics the kernel now
		// and then. Programs still see the feature.
		args += " clearcpuid=cx16"
		// Translated code is kept by its address, so with random ones every program
		// and library would be translated anew each time that it starts.
		args += " norandmaps"
	}
	return args
}
