package machine

import (
	"errors"
	"io/fs"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/process"
	"aenv/runtime/network/addr"
)

// tuneKernel lifts two defaults that container images do not expect, and some that cost the host.
func tuneKernel() error {
	return errors.Join(
		sysctl("fs/inotify/max_user_instances", "1024"),
		sysctl("net/ipv4/ping_group_range", "0 2147483647"),
		// Moving a page makes a private copy of it on the host.
		sysctl("vm/compaction_proactiveness", "0"),
		// Pages in the lists of single CPUs look used. This keeps those lists at their shortest.
		sysctl("vm/percpu_pagelist_high_fraction", "1000000"),
		reportSmallRuns(),
		// The host finds free pages by what this very kernel says of itself.
		sysctl("kernel/kexec_load_disabled", "1"),
	)
}

// sysctl changes a kernel setting, if this kernel has it.
func sysctl(name, value string) error {
	err := os.WriteFile("/proc/sys/"+name, []byte(value), 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// reportSmallRuns has the balloon give back free runs from 64 KiB, not only from 2 MiB.
// Each may become a mapping in the VMM, so a large guest reports larger ones.
func reportSmallRuns() error {
	const mostRuns = 32 << 10
	var memory unix.Sysinfo_t
	if err := unix.Sysinfo(&memory); err != nil {
		return err
	}
	order := min(max(4, bits.Len64(memory.Totalram/4096/mostRuns)), 9)
	return os.WriteFile("/sys/module/page_reporting/parameters/page_reporting_order", []byte(strconv.Itoa(order)), 0)
}

// writeEtc adds what a container runtime would have supplied to an image.
func writeEtc(etc string) error {
	hosts, err := os.ReadFile(filepath.Join(etc, "hosts"))
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = install(filepath.Join(etc, "hosts"), completeHosts(string(hosts)))
	}
	return errors.Join(
		err,
		install(filepath.Join(etc, "hostname"), process.Hostname+"\n"),
		install(filepath.Join(etc, "resolv.conf"), "nameserver "+addr.GatewayIP+"\n"),
		install(filepath.Join(etc, "profile.d", "00-aenv-path.sh"), process.ProfileScript),
		linkIfMissing("/proc/self/mounts", filepath.Join(etc, "mtab")),
	)
}

func linkIfMissing(target, link string) error {
	if err := os.Symlink(target, link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// completeHosts keeps an image's entries and adds the missing local names.
func completeHosts(hosts string) string {
	var known []string
	for line := range strings.Lines(hosts) {
		line, _, _ = strings.Cut(line, "#")
		known = append(known, strings.Fields(line)...)
	}
	if hosts != "" && !strings.HasSuffix(hosts, "\n") {
		hosts += "\n"
	}
	if !slices.Contains(known, "localhost") {
		hosts += "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
	}
	if !slices.Contains(known, process.Hostname) {
		hosts += "127.0.1.1\t" + process.Hostname + "\n"
	}
	return hosts
}

// install gives path this content, replacing a link rather than following it.
func install(path, content string) error {
	if old, err := os.ReadFile(path); err == nil && string(old) == content {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	temp := path + ".aenv"
	defer os.Remove(temp)
	if err := os.WriteFile(temp, []byte(content), 0o644); err != nil {
		return err
	}
	return os.Rename(temp, path)
}
