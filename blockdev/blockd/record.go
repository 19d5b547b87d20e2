package blockd

import (
	"cmp"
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
	set := r.source.recording.Set()
	data := set.Encode()
	m, err := s.repo.Manifest(ctx, r.source.key.Manifest)
	if err != nil {
		return repo.Digest{}, err
	}
	w := s.repo.NewWriter(ctx, repo.WriterOptions{Stored: s.stored})
	defer w.Close()
	for i, v := range m.Volumes {
		if v.Name == repo.MemoryVolume && len(v.Layers) > 1 {
			if m.Volumes[i], err = s.gather(ctx, w, v, slices.Concat(set.First[v.Name], set.Later[v.Name])); err != nil {
				return repo.Digest{}, err
			}
		}
	}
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

// gather makes one layer of a memory, which is what runs go on sharing after a resume.
// What they fetch at their start is stored anew in one piece, as it may lie in many
// chunks, each of which holds little of it.
func (s *server) gather(ctx context.Context, w *repo.Writer, memory repo.Volume, touched []repo.Range) (repo.Volume, error) {
	volume, err := s.reader.Volume(ctx, memory)
	if err != nil {
		return repo.Volume{}, err
	}
	slices.SortFunc(touched, func(a, b repo.Range) int { return cmp.Compare(a.Offset, b.Offset) })
	layer, buf := w.NewLayer(), make([]byte, setBlock)
	for _, r := range faultedRanges(touched, memory.Size) {
		for off := r.Offset; off < r.End(); off += setBlock {
			block := buf[:min(setBlock, r.End()-off)]
			if err := volume.ReadAt(ctx, block, off); err != nil {
				return repo.Volume{}, err
			}
			if err := layer.Write(off, block); err != nil {
				return repo.Volume{}, err
			}
		}
	}
	top, err := layer.Finish()
	if err = cmp.Or(err, w.Flush()); err != nil {
		return repo.Volume{}, err
	}
	memory.Layers = append(slices.Clone(memory.Layers), top)
	return w.Flatten(memory)
}
