package build

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"aenv/blockdev/registry"
	"aenv/repo"
	"aenv/server/api"
	"aenv/server/internal/template"
)

const (
	// stockImage is what the SDKs build from unless told otherwise. The template
	// "base" stands in for it, if its registry is not heard from in stockTimeout.
	stockImage   = "e2bdev/base"
	stockTimeout = 10 * time.Second
)

// base is what a build starts from.
type base struct {
	manifest  repo.Digest
	fromImage bool
}

// findBase imports the recipe's image, or finds its template.
func (s *Service) findBase(ctx context.Context, r api.Recipe, log logger) (base, error) {
	name := r.FromTemplate
	if name == "" {
		log.info(api.PhaseBase, "[base] FROM "+r.FromImage)
		stock := strings.TrimSuffix(strings.TrimPrefix(r.FromImage, "docker.io/"), ":latest") == stockImage
		pinned, err := s.pin(ctx, r, stock)
		if err == nil {
			manifest, err := s.opts.Catalog.Pull(ctx, pinned, 0, log.of(api.PhaseBase))
			return base{manifest, true}, err
		} else if !stock || ctx.Err() != nil {
			return base{}, err
		}
		name = template.Base
		log(levelWarn, api.PhaseBase, fmt.Sprintf("The template %s stands in for the image: %v", name, err))
	}
	log.info(api.PhaseBase, "[base] FROM TEMPLATE "+name)
	ref, err := s.opts.Catalog.Find(ctx, name)
	return base{manifest: ref.Manifest}, err
}

func (s *Service) pin(ctx context.Context, r api.Recipe, stock bool) (template.Pinned, error) {
	if stock {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, stockTimeout, errors.New("its registry does not answer"))
		defer cancel()
	}
	return s.opts.Catalog.Pin(ctx, r.FromImage, loginOf(r))
}

func loginOf(r api.Recipe) *registry.Login {
	if r.Registry == nil {
		return nil
	}
	return &registry.Login{Username: r.Registry.Username, Password: r.Registry.Password}
}

// makeRoom grows a disk by the free space that is asked for, unless that is small beside what a disk has anyway.
func makeRoom(m *repo.Manifest, free int64) {
	const small, gib = 1 << 30, 1 << 30
	if root, _ := m.Volume(repo.RootVolume); free > small {
		template.Grow(m, (root.Size+free+free/16+gib-1)/gib*gib) // inode tables take their share
	}
}

// disksOf returns a manifest of the base's disks alone, with so much more room, which w keeps.
func disksOf(w *repo.Writer, b base, free int64, log logger) (*repo.Manifest, error) {
	m, err := w.Hold(b.manifest)
	if err != nil {
		return nil, err
	}
	if _, ok := m.Volume(repo.RootVolume); !ok {
		return nil, errors.New("it has no root disk")
	}
	if m.Image != nil && m.Image.Architecture != "" && m.Image.Architecture != runtime.GOARCH {
		return nil, fmt.Errorf("it is for %s, and this node is %s", m.Image.Architecture, runtime.GOARCH)
	}
	if m.Machine != nil && !m.Machine.Flushed {
		log(levelWarn, api.PhaseBase, "The snapshot's guest had not written its files out, so its latest changes may be missing")
	}
	volumes := slices.DeleteFunc(m.Volumes, func(v repo.Volume) bool { return !repo.IsDisk(v.Name) })
	disks := &repo.Manifest{Parent: b.manifest, Volumes: volumes, Image: m.Image}
	makeRoom(disks, free)
	return disks, nil
}
