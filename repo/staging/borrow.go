package staging

import (
	"context"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"

	"aenv/repo"
)

// minBorrowed is the fewest pages for which a layer comes to need another pack.
const minBorrowed = 32

// borrow finds the pages of the uploads that are stored already, and puts the disks
// first so that memory can borrow from them. Call landed when the commit ends.
//
// A chunk travels whole with every snapshot that uses any of it. So memory takes
// single pages only from its own capture's disks, and a chunk of another sandbox
// is taken only by a volume that has all of its pages.
func (a *Area) borrow(ctx context.Context, w *repo.Writer, uploads []*upload, pace *pacer) (landed func(), err error) {
	var disks, rest, scanned []*upload
	for _, u := range uploads {
		if isDisk(u.layer) {
			disks = append(disks, u)
		} else {
			rest = append(rest, u)
		}
	}
	copy(uploads, slices.Concat(disks, rest))
	for _, u := range uploads {
		if m := u.layer.memory; m != nil {
			u.unused = m.unused()
			u.disks = slices.DeleteFunc(slices.Clone(disks), func(d *upload) bool { return !slices.Contains(m.disks, d.layer) })
		}
		// Every sandbox of a template starts on its memory, which is best read in one piece.
		if a.cfg.Cached == nil || !isDisk(u.layer) && (u.layer.memory == nil || u.template) {
			continue
		}
		if err := u.scan(ctx, pace); err != nil {
			return nil, err
		}
		scanned = append(scanned, u)
	}
	landed = a.lender.takeOff(ctx, disks)
	found := map[repo.PackID]int{}
	for _, u := range scanned {
		for _, c := range slices.Concat(a.chunksRead(ctx, u), a.lender.find(u)) {
			if err := pace.yield(ctx); err != nil {
				landed()
				return nil, err
			}
			if plain := a.cfg.Cached.Chunk(ctx, c); plain != nil {
				found[c.Pack] += u.match(c, plain)
			}
		}
	}
	maps.DeleteFunc(found, func(_ repo.PackID, pages int) bool { return pages < minBorrowed })
	usable, err := w.Rely(slices.Collect(maps.Keys(found)))
	if err != nil {
		landed()
		return nil, err
	}
	for _, u := range scanned {
		for sum, p := range u.pages {
			if p.chunk != nil && !usable[p.chunk.Pack] {
				u.pages[sum] = page{off: p.off}
			}
		}
	}
	return landed, nil
}

// chunksRead lists the committed chunks that the guest read from its disks while
// it changed this memory, as far as their indexes are on the node.
func (a *Area) chunksRead(ctx context.Context, u *upload) (chunks []repo.Chunk) {
	if u.layer.memory == nil || len(u.pages) < minBorrowed {
		return nil
	}
	seen := map[repo.Digest]bool{}
	for _, disk := range u.layer.memory.disks {
		read := roaring.New()
		for _, pages := range u.read {
			if pages[disk.name] != nil {
				read.Or(pages[disk.name])
			}
		}
		_, volume := disk.View(nil)
		for from, to := range read.Ranges() {
			for _, c := range a.cfg.Cached.Chunks(ctx, *volume, int64(from)*PageSize, int64(to)*PageSize) {
				if !seen[c.Digest] && len(chunks) < maxPages {
					seen[c.Digest], chunks = true, append(chunks, c)
				}
			}
		}
	}
	return chunks
}
