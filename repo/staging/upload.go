package staging

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"

	"aenv/internal/crash"
	"aenv/repo"
	"aenv/repo/store"
)

// window is how much of a volume is merged at a time.
const window = 16 * repo.MaxChunk

// upload turns the staged files from one layer down into one repository layer.
type upload struct {
	layer  *Layer
	pinned []*stagedFile
	files  []File      // highest first
	volume repo.Volume // below the files at first, and with them after success
}

// haste says whether an upload takes every core, or gives way to guests.
type haste bool

const hurried, leisurely haste = true, false

// upload returns once the new layers are durable.
func (a *Area) upload(ctx context.Context, uploads []*upload, speed haste) error {
	select {
	case a.slots <- struct{}{}:
		defer func() { <-a.slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	options, pace := repo.WriterOptions{Stored: a.cfg.Stored}, newPacer(nil)
	if speed == leisurely {
		options.Workers, pace = max(1, runtime.GOMAXPROCS(0)/2), newPacer(a.cfg.Reads)
	}
	if a.cfg.Stored != nil { // which keeps its own copy
		ctx = store.Cold(ctx)
	}
	w := a.repo.NewWriter(ctx, options)
	defer w.Close()
	for _, u := range uploads {
		if err := u.write(ctx, w, pace); err != nil {
			return fmt.Errorf("commit volume %s: %w", u.volume.Name, err)
		}
	}
	crash.At("upload.written")
	if err := w.Flush(); err != nil {
		return err
	}
	crash.At("upload.flushed")
	var roots repo.Roots
	for _, u := range uploads {
		roots.Layers = append(roots.Layers, u.volume.Layers[len(u.volume.Layers)-1])
	}
	return a.pins.Hold(ctx, roots)
}

func (u *upload) write(ctx context.Context, w *repo.Writer, pace *pacer) error {
	layer := w.NewLayer()
	layer.Bottom = len(u.volume.Layers) == 0 && len(u.volume.Remote) == 0
	buf := make([]byte, window)
	var pieces []Piece
	for off := u.next(0); off < u.volume.Size; off = u.next(off) {
		if err := pace.yield(ctx); err != nil {
			return err
		}
		end := min(u.volume.Size, (off/window+1)*window)
		pieces = Plan(pieces[:0], u.files, off, end)
		if err := writePieces(layer, pieces, buf); err != nil {
			return err
		}
		off = end
	}
	digest, err := layer.Finish()
	if err != nil {
		return err
	}
	u.volume.Layers = append(slices.Clone(u.volume.Layers), digest)
	u.volume, err = w.Shorten(u.volume)
	return err
}

// next returns the first offset from off that any file holds, or the volume's size.
func (u *upload) next(off int64) int64 {
	first := u.volume.Size
	for _, f := range u.files {
		first, _ = f.Next(off, first)
	}
	return first
}

// writePieces joins neighbours, so that chunks are as long as they can be.
func writePieces(layer *repo.LayerWriter, pieces []Piece, buf []byte) error {
	run := buf[:0]
	for i, p := range pieces {
		if p.File == nil {
			continue
		}
		part := buf[len(run):][:p.To-p.From]
		if err := p.File.Read(part, p.From); err != nil {
			return err
		}
		run = buf[:len(run)+len(part)]
		if i+1 == len(pieces) || pieces[i+1].File == nil {
			if err := layer.Write(p.To-int64(len(run)), run); err != nil {
				return err
			}
			run = buf[:0]
		}
	}
	return nil
}

// pacer holds an upload back while guests are reading. It waits no longer in all
// than the upload has worked, plus a grace that covers a resume, so that uploads
// on a node that is never quiet still run at half speed.
type pacer struct {
	reads  func() uint64
	seen   uint64
	start  time.Time
	waited time.Duration
}

const (
	quietTime = 10 * time.Millisecond
	grace     = 200 * time.Millisecond
)

func newPacer(reads func() uint64) *pacer {
	if reads == nil {
		reads = func() uint64 { return 0 }
	}
	return &pacer{reads: reads, seen: reads(), start: time.Now()}
}

func (p *pacer) yield(ctx context.Context) error {
	for n := p.reads(); n != p.seen && 2*p.waited < time.Since(p.start)+grace && ctx.Err() == nil; n = p.reads() {
		p.seen = n
		time.Sleep(quietTime)
		p.waited += quietTime
	}
	return ctx.Err()
}
