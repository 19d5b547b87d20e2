package firecracker

import (
	"context"
	"debug/elf"
	"fmt"
	"path/filepath"

	"aenv/runtime/internal/plugin"
	"aenv/runtime/internal/vmm"
)

// FindJailer returns the jailer that goes with the configured Firecracker: the
// configured one, or else one of the same release that lies beside it or on PATH.
// It returns "" if there is none, and Firecracker then gets the same jail as QEMU.
func FindJailer(ctx context.Context, config Config) (string, error) {
	binary, err := plugin.FindBinary(config.Binary, name)
	if err != nil {
		return "", fmt.Errorf("find Firecracker: %w", err)
	}
	want, err := plugin.AskVersion(ctx, binary, "--version")
	if err != nil {
		return "", err
	}
	check := func(candidate string) (string, error) {
		jailer, err := plugin.FindBinary(candidate, "jailer")
		if err != nil {
			return "", fmt.Errorf("find the jailer: %w", err)
		}
		version, err := plugin.AskVersion(ctx, jailer, "--version")
		if err == nil && version != want {
			err = fmt.Errorf("%s is of release %s, and Firecracker of %s", jailer, version, want)
		}
		return jailer, err
	}
	if config.Jailer != "" {
		return check(config.Jailer)
	}
	for _, candidate := range []string{filepath.Join(filepath.Dir(binary), "jailer"), ""} {
		if jailer, err := check(candidate); err == nil {
			return jailer, nil
		}
	}
	return "", nil
}

func newJail(ctx context.Context, config Config, binary string) (*vmm.Jail, error) {
	jailer, err := FindJailer(ctx, config)
	if err != nil {
		return nil, err
	}
	if isStatic(binary) {
		return &vmm.Jail{Jailer: jailer}, nil
	}
	return &vmm.Jail{Jailer: jailer, Shows: vmm.Libraries}, nil
}

// isStatic is true of every official release.
func isStatic(binary string) bool {
	file, err := elf.Open(binary)
	if err != nil {
		return false
	}
	defer file.Close()
	return file.Section(".interp") == nil
}
