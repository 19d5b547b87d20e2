// Package testenv gives tests what they need to run real guests.
//
//	AENV_TEST_RUNTIME  qemu (the default), qemu-kvm or firecracker
//	AENV_TEST_ASSETS   a directory that deploy/assets.sh has filled
//	AENV_TEST_BIN      the directory that holds aenv-guest
package testenv

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime"
	"aenv/runtime/boot"
	"aenv/runtime/firecracker"
	"aenv/runtime/qemu"
)

// RuntimeName is the plug-in under test.
func RuntimeName() string { return cmp.Or(os.Getenv("AENV_TEST_RUNTIME"), "qemu") }

// NewRuntime returns the plug-in under test.
func NewRuntime(ctx context.Context) (runtime.Runtime, error) {
	switch name := RuntimeName(); name {
	case "qemu", "qemu-kvm":
		return qemu.New(ctx, qemu.Config{KVM: name == "qemu-kvm"})
	case "firecracker":
		return firecracker.New(ctx, firecracker.Config{Binary: os.Getenv("AENV_FIRECRACKER")})
	default:
		return nil, fmt.Errorf("AENV_TEST_RUNTIME is %q, not qemu, qemu-kvm or firecracker", name)
	}
}

// Kernel returns the files to boot, or skips the test if guests cannot run.
func Kernel(t testing.TB) runtime.Kernel {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: running guests needs root")
	}
	assets, bin := os.Getenv("AENV_TEST_ASSETS"), os.Getenv("AENV_TEST_BIN")
	if assets == "" || bin == "" {
		t.Skip("SKIPPED: running guests needs AENV_TEST_ASSETS and AENV_TEST_BIN, which `make test` sets")
	}
	files, err := boot.Prepare(t.Context(), boot.Options{
		Kernel: filepath.Join(assets, "kernel"),
		Guest:  filepath.Join(bin, "aenv-guest"),
		Dir:    t.TempDir(),
	})
	require.NoError(t, err)
	return runtime.Kernel{Image: files.Image, Initrd: files.Initrd}
}
