package files

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"aenv/blockdev/internal/extfs"
	"aenv/repo"
)

const (
	// One Diff goes over at most maxSpanned bytes of files, and reads at most maxCompared of them.
	maxSpanned, maxCompared = 1 << 40, 16 << 30
	// step is how much is compared at once. Less counts as minStep.
	step, minStep = 1 << 20, 4 << 10
)

// The values of Change.Kind.
const (
	Added    = "added"
	Deleted  = "deleted"
	Modified = "modified" // its type, content or target
	// Attributes means that only its mode, owner or group differs.
	Attributes = "attributes"
)

// Change is a path at which two trees differ. A side that lacks it is nil.
type Change struct {
	Kind     string
	Path     string
	Old, New *File

	base string // the directory that was compared
}

// Diff yields the changes from one tree to another. It goes by contents, and never
// by times, which a guest can set. Data is read only where chunks' digests differ.
// An error ends it.
func Diff(ctx context.Context, from, to *Tree, scope Scope) iter.Seq2[Change, error] {
	return func(yield func(Change, error) bool) {
		var c comparer
		err := walk(ctx, [2]*Tree{from, to}, scope, func(p pair, base string) error {
			change := Change{Path: cmp.Or(p[0], p[1]).Path, Old: p[0], New: p[1], base: base}
			var err error
			if change.Kind, err = c.kind(ctx, p[0], p[1]); err != nil || change.Kind == "" {
				return at(change.Path, err)
			}
			return goOn(yield(change, nil))
		})
		if err != nil && !errors.Is(err, errStop) {
			yield(Change{}, err)
		}
	}
}

type comparer struct {
	spanned, compared int64
	buffers           [2][]byte
}

func (c *comparer) kind(ctx context.Context, a, b *File) (string, error) {
	switch {
	case a == nil:
		return Added, nil
	case b == nil:
		return Deleted, nil
	case a.Type != b.Type || a.Size != b.Size || a.Target != b.Target || a.inode.Device != b.inode.Device:
		return Modified, nil
	}
	if a.Size > 0 {
		if equal, err := c.equal(ctx, pair{a, b}); err != nil || !equal {
			return Modified, err
		}
	}
	if a.Mode != b.Mode || a.UID != b.UID || a.GID != b.GID {
		return Attributes, nil
	}
	return "", nil
}

// equal compares two files of one size, passing over the holes that they share.
func (c *comparer) equal(ctx context.Context, p pair) (bool, error) {
	var contents [2]*extfs.Content
	for side, f := range p {
		var err error
		if contents[side], err = f.tree.fs.Content(ctx, f.inode); err != nil {
			return false, err
		}
	}
	for off := int64(0); off < p[0].Size; {
		end, addresses := stretch(contents, off)
		if addresses != [2]int64{} {
			end = min(end, off+step)
			if c.spanned += max(end-off, minStep); c.spanned > maxSpanned {
				return false, fmt.Errorf("%w: the files come to over %d GiB; name a directory", ErrLimit, maxSpanned>>30)
			}
			same, err := sameChunks(ctx, p, addresses, end-off)
			if err == nil && !same {
				same, err = c.sameBytes(ctx, contents, off, end-off)
			}
			if err != nil || !same {
				return false, err
			}
		}
		off = end
	}
	return true, nil
}

// stretch returns how far from off both files are each in one piece, and where that
// begins on their disks. A hole is at zero.
func stretch(contents [2]*extfs.Content, off int64) (end int64, addresses [2]int64) {
	end = contents[0].Size
	for side, content := range contents {
		if runs := content.From(off); len(runs) > 0 && runs[0].Offset > off {
			end = min(end, runs[0].Offset)
		} else if len(runs) > 0 {
			end, addresses[side] = min(end, runs[0].End()), runs[0].Address+off-runs[0].Offset
		}
	}
	return end, addresses
}

// sameChunks reports whether the disks' indexes alone prove two stretches equal.
func sameChunks(ctx context.Context, p pair, addresses [2]int64, length int64) (bool, error) {
	type part struct {
		offset, length, skip int64
		chunk                repo.Digest
	}
	a, b := p[0].tree, p[1].tree
	if slices.Contains(addresses[:], 0) || !slices.Equal(a.remote, b.remote) || len(a.remote) > 0 && addresses[0] != addresses[1] {
		return false, nil
	}
	var parts [2][]part
	for side, f := range p {
		if !f.tree.fs.InPlace(addresses[side], length) {
			return false, nil
		}
		for e, err := range f.tree.disk.Extents(ctx, addresses[side], length) {
			if err != nil {
				return false, err
			}
			one := part{offset: e.Offset - addresses[side], length: e.Length}
			if e.Chunk != nil {
				one.chunk, one.skip = e.Chunk.Digest, e.Skip
			}
			parts[side] = append(parts[side], one)
		}
	}
	return slices.Equal(parts[0], parts[1]), ctx.Err()
}

func (c *comparer) sameBytes(ctx context.Context, contents [2]*extfs.Content, off, length int64) (bool, error) {
	if c.compared += max(length, minStep); c.compared > maxCompared {
		return false, fmt.Errorf("%w: over %d GiB would have to be compared; name a directory", ErrLimit, maxCompared>>30)
	}
	for side, content := range contents {
		c.buffers[side] = slices.Grow(c.buffers[side][:0], int(length))[:length]
		if err := content.ReadAt(ctx, c.buffers[side], off); err != nil {
			return false, err
		}
	}
	return bytes.Equal(c.buffers[0], c.buffers[1]), nil
}
