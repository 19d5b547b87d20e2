package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"aenv/blockdev/image"
	"aenv/repo"
	"aenv/repo/location"
	"aenv/runtime/boot"
	"aenv/runtime/detect"
	"aenv/server/internal/template"
)

// SetupOptions name what a home is filled from. An empty one leaves that part alone.
type SetupOptions struct {
	// Kernel is an unpacked kernel package, a vmlinux or a bzImage.
	Kernel string
	// Base is an import source for the template "base".
	Base string
}

// Setup fills a home, so that Run needs nothing else, the network included. It
// does only what has not been done, and may be interrupted.
func Setup(ctx context.Context, c Config, options SetupOptions, log *slog.Logger) error {
	h, err := openHome(c)
	if err != nil {
		return err
	}
	unlock, err := h.lock()
	if err != nil {
		return err
	}
	defer unlock()
	if _, err := h.apiKey(); err != nil {
		return err
	}
	guest, err := os.ReadFile(h.guestBinary())
	if err != nil {
		return fmt.Errorf("aenv-guest must lie beside aenv-server: %w", err)
	}
	if err := writeFile(h.path("bin", "aenv-guest"), guest, 0o755); err != nil {
		return err
	}
	if options.Kernel != "" {
		if err := boot.Install(options.Kernel, h.path("boot")); err != nil {
			return err
		}
	}
	r, err := location.Open(ctx, h.Repo)
	if errors.Is(err, repo.ErrNotFound) {
		if r, err = location.Init(ctx, h.Repo); errors.Is(err, repo.ErrConflict) { // another node was quicker
			r, err = location.Open(ctx, h.Repo)
		}
	}
	if err != nil || options.Base == "" {
		return err
	}
	return h.importBase(ctx, r, options.Base, log)
}

// importBase imports the source if it has changed or "base" is missing, so that
// a "base" that the operator has moved stays. In a cluster only the node that first set it does so.
func (h home) importBase(ctx context.Context, r *repo.Repo, source string, log *slog.Logger) error {
	stampFile, stamp := h.path("base.stamp"), fmt.Sprintln(r.ID(), source, lastChange(source))
	done, _ := os.ReadFile(stampFile) // without it the import is done again
	_, err := r.Resolve(ctx, template.Base)
	if err == nil && (string(done) == stamp || done == nil && len(h.Cluster.Schedulers) > 0) || err != nil && !errors.Is(err, repo.ErrNotFound) {
		return err
	}
	log.Info("importing the base template", "source", source)
	if _, err := image.Import(ctx, r, source, template.Base, image.Options{Registry: h.Registry}); err != nil {
		return err
	}
	return writeFile(stampFile, []byte(stamp), 0o600)
}

// lastChange sums up the sizes and times of the files that a source names.
func lastChange(source string) int64 {
	if strings.HasPrefix(source, "docker://") {
		return 0
	}
	path := source
	if kind, rest, ok := strings.Cut(source, ":"); ok && !strings.Contains(kind, "/") {
		path = rest
	}
	if _, err := os.Stat(path); err != nil {
		path, _, _ = strings.Cut(path, ":") // a tag follows
	}
	return treeChange(path)
}

// treeChange sums up the sizes and times of a file, or of all below a directory.
func treeChange(path string) (sum int64) {
	path, _ = filepath.EvalSymlinks(path)
	_ = filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			sum += info.Size() + info.ModTime().UnixNano()
		}
		return err
	})
	return sum
}

// CheckKVM reports whether this host's KVM really runs the home's kernel, and why.
func CheckKVM(ctx context.Context, c Config) (works bool, why string, err error) {
	h, err := openHome(c)
	if err != nil {
		return false, "", err
	}
	_, options, err := h.vmOptions()
	if err != nil {
		return false, "", err
	}
	works, why = detect.KVMWorks(ctx, options)
	return works, why, nil
}
