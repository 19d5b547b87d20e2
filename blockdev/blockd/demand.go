package blockd

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"aenv/blockdev/internal/extfs"
	"aenv/cache"
	"aenv/repo"
)

const (
	// The server follows so many images, and so many pages of each, in about 2 MiB at most.
	maxDemands     = 256
	maxDemandPages = 1 << 20
	// These bound one search for files: the memory of the names that it meets and the
	// ranges that it lists, its time, and its requests to the store.
	searchBytes = 128 << 20
	searchTime  = time.Minute
	fetchBudget = 256
)

// Wanted is a file or directory of an image that its sandboxes read.
type Wanted struct {
	Path   string
	Ranges []repo.Range `json:",omitempty"` // sorted; none for a directory
	Often  bool         `json:",omitempty"` // some of it was read more than once
}

// Demand has the server count what runs read of an image's root disk from now on,
// unless it does already. It returns the bytes read once, plus those read again.
// A run counts for the highest such image that its root disk is stacked on.
func (c *Client) Demand(ctx context.Context, root repo.Volume) (int64, error) {
	return call[int64](ctx, c, "demand", request{Root: root})
}

// WantedFiles lists the files that Demand has counted, as far as the directories
// that lead to them are on the node.
func (c *Client) WantedFiles(ctx context.Context, root repo.Volume) ([]Wanted, error) {
	return call[[]Wanted](ctx, c, "wanted-files", request{Root: root})
}

// demand is the pages that runs have read of one image.
type demand struct {
	mu          sync.Mutex
	once, again roaring.Bitmap
	pages       int64 // in both
}

func (d *demand) note(from, to int64) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for page := from / pageSize; page*pageSize < to && d.pages < maxDemandPages; page++ {
		if d.once.CheckedAdd(uint32(page)) || d.again.CheckedAdd(uint32(page)) {
			d.pages++
		}
	}
}

// layerNames lists a volume's layers, highest first.
func layerNames(v repo.Volume) (names []string) {
	for _, l := range v.Remote {
		names = append(names, l.Digest)
	}
	for _, l := range v.Layers {
		names = append(names, l.String())
	}
	slices.Reverse(names)
	return names
}

// demandOf returns that of the highest image below a root disk, or nil.
func (s *server) demandOf(root repo.Volume) *demand {
	for _, name := range layerNames(root) {
		if d, ok := s.demands.Get(name); ok {
			return d
		}
	}
	return nil
}

func (s *server) follow(root repo.Volume) (*demand, error) {
	names := layerNames(root)
	if len(names) == 0 {
		return nil, fmt.Errorf("%w: the disk has no layers", repo.ErrInvalid)
	}
	fresh := new(demand)
	if known, ok, _ := s.demands.PeekOrAdd(names[0], fresh); ok {
		return known, nil
	}
	return fresh, nil
}

func (s *server) demanded(root repo.Volume) (int64, error) {
	d, err := s.follow(root)
	if err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.pages * pageSize, nil
}

// thrifty is a disk that asks the store only a few times.
type thrifty struct {
	*repo.Stack
	fetches int
}

func (t *thrifty) ReadAt(ctx context.Context, p []byte, off int64) error {
	err := t.Stack.ReadAt(cache.NoFetch(ctx), p, off)
	if errors.Is(err, cache.ErrMiss) && t.fetches < fetchBudget {
		t.fetches++
		return t.Stack.ReadAt(ctx, p, off)
	}
	return err
}

func (s *server) wantedFiles(ctx context.Context, root repo.Volume) (wanted []Wanted, err error) {
	d, err := s.follow(root)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	once, again := d.once.Clone(), d.again.Clone()
	d.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, searchTime)
	defer cancel()
	volume, err := s.reader.Volume(ctx, root)
	if err != nil {
		return nil, err
	}
	files, err := extfs.Open(ctx, &thrifty{Stack: volume})
	if err != nil {
		return nil, err
	}
	// Breadth first, so that the fetches go to the directories near the root. What
	// cannot be read is passed over.
	queue, seen, room := []extfs.Name{{Name: "/", Inode: extfs.Root}}, roaring.BitmapOf(extfs.Root), searchBytes
	for ; len(queue) > 0 && room > 0 && ctx.Err() == nil; queue = queue[1:] {
		at := queue[0]
		inode, err := files.Inode(ctx, at.Inode)
		if err != nil || !inode.Mode.IsRegular() && !inode.Mode.IsDir() {
			continue
		}
		content, err := files.Content(ctx, inode)
		if err != nil {
			continue
		}
		if w := (Wanted{at.Name, rangesIn(content, once), len(rangesIn(content, again)) > 0}); len(w.Ranges) > 0 {
			if inode.Mode.IsDir() {
				w.Ranges = nil
			}
			wanted, room = append(wanted, w), room-len(w.Path)-64*len(w.Ranges)
		}
		if !inode.Mode.IsDir() {
			continue
		}
		if dir, err := files.Directory(ctx, inode); err == nil {
			for _, n := range dir.Names {
				if size := len(at.Name) + len(n.Name); size < extfs.MaxPath && room > searchBytes/4 && seen.CheckedAdd(n.Inode) {
					queue, room = append(queue, extfs.Name{Name: path.Join(at.Name, n.Name), Inode: n.Inode}), room-size-32
				}
			}
		}
	}
	return wanted, nil
}

// rangesIn returns the parts of a file that lie in these pages of its disk.
func rangesIn(file *extfs.Content, pages *roaring.Bitmap) (ranges []repo.Range) {
	for _, r := range file.Runs {
		for page := pages.NextValue(uint32(r.Address / pageSize)); page >= 0 && page*pageSize < r.Address+r.Length; page = pages.NextValue(uint32(page + 1)) {
			from, to := max(0, page*pageSize-r.Address), min(r.Length, (page+1)*pageSize-r.Address)
			if last := len(ranges) - 1; last >= 0 && ranges[last].End() == r.Offset+from {
				ranges[last].Length += to - from
			} else {
				ranges = append(ranges, repo.Range{Offset: r.Offset + from, Length: to - from})
			}
			if to == r.Length {
				break
			}
		}
	}
	return ranges
}
