package blockd

import (
	"context"
	"errors"
	"os"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2"

	"aenv/blockdev/internal/fusefs"
	"aenv/blockdev/internal/stack"
	"aenv/cache"
	"aenv/repo"
)

// A patch is copied whole before the guest runs. It is used if it is at most
// maxPatch, and at most a patchShare of the memory that it lets the guest share.
const (
	maxPatch   = 64 << 20
	patchShare = 3
)

// patch is a source's memory as the pages in which it differs from a base, which
// is the memory of its template or of another ancestor that many runs map.
type patch struct {
	base    repo.Volume
	extents []Extent
	chunks  []repo.Chunk // that its committed pages lie in
	// unsettled are the pages that a commit may yet change.
	unsettled *roaring.Bitmap
	memory    *stack.Stack
	file      *fusefs.File
}

func (p *patch) Size() int64 {
	if len(p.extents) == 0 {
		return 0
	}
	last := p.extents[len(p.extents)-1]
	return last.FileOffset + last.Length
}

func (p *patch) ReadAt(ctx context.Context, buf []byte, off int64) error {
	first := sort.Search(len(p.extents), func(i int) bool { return p.extents[i].FileOffset+p.extents[i].Length > off })
	for _, e := range p.extents[first:] {
		n := min(int64(len(buf)), e.FileOffset+e.Length-off)
		if n == 0 {
			break
		}
		if err := p.memory.ReadAt(ctx, buf[:n], e.Offset+off-e.FileOffset); err != nil {
			return err
		}
		buf, off = buf[n:], off+n
	}
	return nil
}

func (*patch) WriteAt(context.Context, []byte, int64) error { return os.ErrPermission }

// patchOf returns a source's patch, or nil if its memory is best mapped as it is:
// it differs too much from any base, or it is not on the node.
func (s *server) patchOf(ctx context.Context, src *source) *patch {
	src.planning.Lock()
	defer src.planning.Unlock()
	ctx, cancel := context.WithTimeout(cache.NoFetch(ctx), localTimeout)
	defer cancel()
	if !src.planned {
		var err error
		src.patch, err = s.planPatch(ctx, src)
		src.planned = err == nil
	}
	// A commit may have merged the base's layers since, and then nothing keeps them.
	_, now := src.lineage.Layer(repo.MemoryVolume).View(nil)
	if src.patch == nil || !startsWith(now.Layers, src.patch.base.Layers) {
		return nil
	}
	for chunks := range slices.Chunk(src.patch.chunks, 64) {
		if _, err := s.cache.ReadChunks(ctx, chunks); err != nil {
			return nil
		}
	}
	return src.patch
}

func startsWith(layers, lowest []repo.Digest) bool {
	return len(lowest) <= len(layers) && slices.Equal(lowest, layers[:len(lowest)])
}

func (s *server) planPatch(ctx context.Context, src *source) (*patch, error) {
	memory := src.lineage.Layer(repo.MemoryVolume)
	unsettled := src.lineage.Unsettled()
	files, volume := memory.View(nil)
	for _, depth := range s.baseDepths(*volume) {
		base, own := *volume, *volume
		base.Layers, own.Layers = volume.Layers[:depth], volume.Layers[depth:]
		below, err := s.reader.Volume(ctx, base)
		above, ownErr := s.reader.Volume(ctx, own)
		if err = errors.Join(err, ownErr); err != nil {
			return nil, err
		}
		// Beyond a few times the limit, not enough of them will turn out to be free.
		limit, pages := uint64(min(maxPatch, below.DataBytes()/patchShare)/pageSize), stagedPages(files, volume.Size)
		if above.DataBytes() > 8*maxPatch || pages.GetCardinality() > 8*maxPatch/pageSize {
			continue
		}
		var committed []repo.Extent
		for e, err := range above.Extents(ctx, 0, volume.Size) {
			if err != nil {
				return nil, err
			}
			addPages(pages, e.Offset, e.End())
			committed = append(committed, e)
		}
		if pages.AndNot(s.freeAmong(memory, src.lineage.KernelInfo(), pages)); pages.GetCardinality() <= limit {
			p := &patch{base: base, extents: pageExtents(pages), chunks: chunksOf(committed, pages), unsettled: unsettled, memory: stack.New(s.reader, memory, nil)}
			p.file = s.mount.Add("patch", p, fusefs.Writable) // which is to say uncached
			return p, nil
		}
	}
	return nil, nil
}

// chunksOf lists the chunks of those extents that touch the pages, each once.
func chunksOf(extents []repo.Extent, pages *roaring.Bitmap) (chunks []repo.Chunk) {
	seen := map[repo.Digest]bool{}
	for _, e := range extents {
		if e.Chunk != nil && !seen[e.Chunk.Digest] && pages.IntersectsWithInterval(uint64(e.Offset/pageSize), uint64((e.End()+pageSize-1)/pageSize)) {
			seen[e.Chunk.Digest], chunks = true, append(chunks, *e.Chunk)
		}
	}
	return chunks
}

// baseDepths lists how many of a memory's lowest layers make a base, fewest first.
func (s *server) baseDepths(memory repo.Volume) []int {
	if len(memory.Layers) == 0 {
		return nil
	}
	depths := []int{1}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, src := range s.sources {
		if layers := src.baseLayers(); src.runs > 0 && len(layers) > 1 && startsWith(memory.Layers, layers) {
			depths = append(depths, len(layers))
		}
	}
	slices.Sort(depths)
	return slices.Compact(depths)
}

// baseLayers returns those of a committed memory that is mapped as it is by several
// runs. It needs server.mu.
func (src *source) baseLayers() []repo.Digest {
	if src.shared {
		if files, volume := src.lineage.Layer(repo.MemoryVolume).View(nil); len(files) == 0 {
			return volume.Layers
		}
	}
	return nil
}

// acquireBase returns a source with the patch's base as its memory, counting one
// more run of it. It makes one up if the template's own is not open.
func (s *server) acquireBase(ctx context.Context, of *source, base repo.Volume) (*source, error) {
	s.mu.Lock()
	var best *source
	for _, src := range s.sources {
		if slices.Equal(src.baseLayers(), base.Layers) && src.lineage.Layer(repo.MemoryVolume).Size() == base.Size && (best == nil || src.runs > best.runs) {
			best = src
		}
	}
	if best != nil {
		s.countRun(best)
	}
	s.mu.Unlock()
	if best != nil {
		return best, nil
	}
	m := &repo.Manifest{Volumes: []repo.Volume{base}}
	if set := of.lineage.Layer(repo.WorkingSetVolume); set != nil {
		_, volume := set.View(nil)
		m.Volumes = append(m.Volumes, *volume)
	}
	fresh := &source{
		key: sourceKey{base: base.Layers[len(base.Layers)-1], zeros: base.Size}, lineage: s.area.FromManifest(repo.Digest{}, m),
		shared: true, failures: failures{deadline: s.readDeadline},
	}
	if err := s.serveSource(ctx, fresh); err != nil {
		return nil, err
	}
	return s.shareFresh(fresh), nil
}
