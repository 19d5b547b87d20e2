package repo

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"iter"

	"golang.org/x/sync/errgroup"
)

// RemoteLayer is an overlaybd layer that stays in a container registry. The
// repository does not hold it, and its bytes are outside the hash chain.
type RemoteLayer struct {
	Repository string `json:"repository"` // HOST/PATH
	Digest     string `json:"digest"`     // of the blob
	Size       int64  `json:"size"`       // of the blob
}

// RemoteStack is a volume's remote layers, opened. It is safe for concurrent use.
type RemoteStack interface {
	// ReadAt fills all of p, with zeros where no layer has data, or fails.
	ReadAt(ctx context.Context, p []byte, off int64) error
	// Data yields in order the start and end of each part of [from, to) that has data.
	Data(from, to int64) iter.Seq2[int64, int64]
}

// RemoteOpener opens remote layers, given lowest first.
type RemoteOpener func(ctx context.Context, layers []RemoteLayer) (RemoteStack, error)

// WithRemote returns a Reader that also opens volumes with remote layers. It
// shares the decoded indexes of rd.
func (rd *Reader) WithRemote(open RemoteOpener) *Reader {
	with := *rd
	with.remote = open
	return &with
}

func checkRemote(v Volume) error {
	if len(v.Remote) > maxLayers {
		return fmt.Errorf("volume %s has %d remote layers, and the limit is %d", v.Name, len(v.Remote), maxLayers)
	}
	for i, l := range v.Remote {
		if _, err := ParseDigest(l.Digest); err != nil || l.Repository == "" || l.Size <= 0 {
			return fmt.Errorf("remote layer %d of volume %s lacks a repository, a SHA-256 digest or a size", i+1, v.Name)
		}
	}
	return nil
}

func (s *Stack) openRemote(ctx context.Context, v Volume) (err error) {
	if len(v.Remote) == 0 {
		return nil
	}
	if s.reader.remote == nil {
		return errorf(ErrInvalid, "volume %s lies on layers in the registry %s, which this operation does not read", v.Name, v.Remote[0].Repository)
	}
	s.remote, err = s.reader.remote(ctx, v.Remote)
	return err
}

// readRemote fills the parts of p that no layer of the repository maps.
func (s *Stack) readRemote(ctx context.Context, p []byte, off int64) error {
	return s.partition(ctx, off, off+int64(len(p)), func(Extent) error { return nil }, func(from, to int64) error {
		return s.remote.ReadAt(ctx, p[from-off:to-off], from)
	})
}

// partition passes each part of [from, to), in order, to mapped or to gap.
func (s *Stack) partition(ctx context.Context, from, to int64, mapped func(Extent) error, gap func(from, to int64) error) error {
	for e, err := range s.Extents(ctx, from, to-from) {
		if err == nil && from < e.Offset {
			err = gap(from, e.Offset)
		}
		if err == nil {
			err = mapped(e)
		}
		if err != nil {
			return err
		}
		from = e.End()
	}
	if from < to {
		return gap(from, to)
	}
	return nil
}

// Data calls visit, in order, for each range that holds data in any layer, remote
// ones included. The rest of the volume reads as zeros.
func (s *Stack) Data(ctx context.Context, visit func(from, to int64) error) error {
	return s.partition(ctx, 0, s.size, func(e Extent) error {
		if e.Chunk == nil {
			return nil
		}
		return visit(e.Offset, e.End())
	}, func(from, to int64) error {
		if s.remote == nil {
			return nil
		}
		for from, to := range s.remote.Data(from, to) {
			if err := visit(from, to); err != nil {
				return err
			}
		}
		return nil
	})
}

// exportWithRemote reads whole windows, as remote layers have no chunks to batch.
func (s *Stack) exportWithRemote(ctx context.Context, w io.WriterAt, progress func(int64)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requests)
	meter := meter{report: progress}
	var done int64
	err := s.Data(ctx, func(from, to int64) error {
		for done = max(done, from/blockSize*blockSize); done < to && ctx.Err() == nil; done += exportBatch {
			off := done
			group.Go(func() error { return s.exportWindow(ctx, w, off, &meter) })
		}
		return ctx.Err()
	})
	return cmp.Or(group.Wait(), err)
}

func (s *Stack) exportWindow(ctx context.Context, w io.WriterAt, off int64, meter *meter) error {
	data := make([]byte, min(exportBatch, s.size-off))
	if err := s.ReadAt(ctx, data, off); err != nil {
		return err
	}
	for len(data) > 0 {
		n, zeros := nextRun(off, data)
		if !zeros {
			if _, err := w.WriteAt(data[:n], off); err != nil {
				return err
			}
			meter.add(int64(n))
		}
		off, data = off+int64(n), data[n:]
	}
	return nil
}
