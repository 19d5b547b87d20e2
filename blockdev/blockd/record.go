package blockd

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"aenv/blockdev/internal/fusefs"
	"aenv/blockdev/internal/workset"
	"aenv/repo"
)

// recording belongs to a source that one run has to itself. Its memory is a new
// inode on a mount without read-ahead, so each page that the guest touches is one read.
type recording struct {
	workset.Recorder
	dir   string
	mount *fusefs.Mount
}

func (s *server) newRecording() (*recording, error) {
	r := &recording{dir: filepath.Join(s.recordDir, rand.Text()[:12])}
	var err error
	if r.mount, err = s.mount.Exact(r.dir); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *recording) close() error {
	return errors.Join(r.mount.Close(), os.Remove(r.dir))
}

// clearRecordings removes the mounts that a dead server left.
func clearRecordings(dir string) error {
	entries, _ := os.ReadDir(dir) // RemoveAll reports what matters
	for _, entry := range entries {
		fusefs.Clear(filepath.Join(dir, entry.Name()))
	}
	return os.RemoveAll(dir)
}

// watch returns the device, with its reads noted unless r is nil.
func (r *recording) watch(volume string, device fusefs.Device) fusefs.Device {
	if r == nil {
		return device
	}
	return watched{device, r, volume}
}

type watched struct {
	fusefs.Device
	recording *recording
	volume    string
}

func (w watched) ReadAt(ctx context.Context, p []byte, off int64) error {
	w.recording.Read(w.volume, off, int64(len(p)))
	return w.Device.ReadAt(ctx, p, off)
}

// lockRecorded is lockRun for a run that is being recorded.
func (s *server) lockRecorded(name string) (*run, error) {
	r, err := s.lockRun(name)
	if err == nil && r.source.recording == nil {
		r.mu.Unlock()
		return nil, fmt.Errorf("%w: run %q is not being recorded", repo.ErrInvalid, name)
	}
	return r, err
}

func (s *server) mark(name string) error {
	r, err := s.lockRecorded(name)
	if err != nil {
		return err
	}
	defer r.mu.Unlock()
	r.source.recording.Mark()
	return nil
}

func (s *server) saveRecording(ctx context.Context, name string) (repo.Digest, error) {
	r, err := s.lockRecorded(name)
	if err != nil {
		return repo.Digest{}, err
	}
	defer r.mu.Unlock()
	ctx, stop := r.bound(ctx)
	defer stop()
	data := r.source.recording.Set().Encode()
	m, err := s.repo.Manifest(ctx, r.source.key.Manifest)
	if err != nil {
		return repo.Digest{}, err
	}
	w := s.repo.NewWriter(ctx, repo.WriterOptions{Stored: s.stored})
	defer w.Close()
	layer := w.NewLayer()
	if err := layer.Write(0, data); err != nil {
		return repo.Digest{}, err
	}
	digest, err := layer.Finish()
	if err != nil {
		return repo.Digest{}, err
	}
	m.Volumes = slices.DeleteFunc(m.Volumes, func(v repo.Volume) bool { return v.Name == repo.WorkingSetVolume })
	m.Volumes = append(m.Volumes, repo.Volume{Name: repo.WorkingSetVolume, Size: int64(len(data)), Layers: []repo.Digest{digest}})
	if digest, err = w.Commit(m); err != nil {
		return repo.Digest{}, err
	}
	return digest, s.area.Hold(ctx, digest) // until the caller has named it
}
