package repo

import (
	"context"
	"errors"
	"math"
	"strings"

	"aenv/repo/store"
)

// A layer is one object: the root of its index, and its placement. Numbers
// without a size are unsigned LEB128.
//
//	root length (4)
//	root:      "AENVLYR1" | page count
//	           per page: gap | span | extent count | data bytes | index part's digest (32) | size
//	placement: pack count, then per pack: ID (16)
//	           per page: index part's location | location part's digest (32) | size | location
//	CRC-32C of all before (4)
//
// The layer's digest covers only the root, so the object may be replaced by one
// that places the same chunks elsewhere. The placement lists every pack that
// the layer needs, its data's too.
const (
	layerMagic = "AENVLYR1"
	maxLayer   = 256 << 20
)

// layer is a decoded layer object. It is shared, and never changes.
type layer struct {
	digest Digest
	root   []byte
	pages  []pageRef
	packs  []PackID
}

// pageRef says what a page covers and where its two parts lie.
type pageRef struct {
	start, end       int64
	extents, bytes   int64 // bytes leaves zeros out
	index, locations Chunk
}

func layerKey(d Digest) string { return shardedKey("layers", d.Hex()) }

func encodeRoot(pages []pageRef) []byte {
	out := appendNumbers([]byte(layerMagic), len(pages))
	var end int64
	for i := range pages {
		p := &pages[i]
		out = appendIdentity(appendNumbers(out, p.start-end, p.end-p.start, p.extents, p.bytes), &p.index)
		end = p.end
	}
	return out
}

func (l *layer) encode() []byte {
	var packs packList
	for _, id := range l.packs {
		packs.number(id)
	}
	var body []byte
	var previous *Chunk
	for i := range l.pages {
		p := &l.pages[i]
		body = packs.appendLocation(body, &p.index, previous)
		body = packs.appendLocation(appendIdentity(body, &p.locations), &p.locations, &p.index)
		previous = &p.locations
	}
	out := append(le.AppendUint32(nil, uint32(len(l.root))), l.root...)
	out = append(packs.appendTo(out), body...)
	return le.AppendUint32(out, checksum(out))
}

func decodeLayer(data []byte) (*layer, error) {
	n := len(data) - 4
	if n < 4 || checksum(data[:n]) != le.Uint32(data[n:]) {
		return nil, errors.New("it does not match its checksum")
	}
	size, body := int64(le.Uint32(data)), data[4:n]
	if size > int64(len(body)) || !strings.HasPrefix(string(body[:min(size, 8)]), layerMagic) {
		return nil, errors.New("it is no layer of a known format")
	}
	l := &layer{root: body[:size], digest: Sum(body[:size])}
	if err := l.decodeRoot(); err != nil {
		return nil, err
	}
	s := scanner{rest: body[size:]}
	l.packs = s.packs()
	var previous *Chunk
	for i := range l.pages {
		p := &l.pages[i]
		s.location(l.packs, &p.index, previous)
		s.identity(&p.locations)
		s.location(l.packs, &p.locations, &p.index)
		previous = &p.locations
	}
	return l, s.finish()
}

func (l *layer) decodeRoot() error {
	s := scanner{rest: l.root[len(layerMagic):]}
	l.pages = make([]pageRef, s.count("page", len(Digest{})+5, math.MaxInt))
	var end int64
	for i := range l.pages {
		p := &l.pages[i]
		p.start = end + s.number("gap", 0, MaxVolume-end)
		p.end = p.start + s.number("span", 1, MaxVolume-p.start)
		p.extents = s.number("extent count", 1, maxPageExtents)
		p.bytes = s.number("data size", 0, p.end-p.start)
		s.identity(&p.index)
		end = p.end
	}
	return s.finish()
}

// LayerInfo sums a layer up.
type LayerInfo struct {
	Digest  Digest `json:"digest"`
	Extents int64  `json:"extents"`
	Bytes   int64  `json:"bytes"` // of data, before compression and sharing
	Packs   int    `json:"packs"`
}

func (l *layer) info() LayerInfo {
	info := LayerInfo{Digest: l.digest, Packs: len(l.packs)}
	for i := range l.pages {
		info.Extents += l.pages[i].extents
		info.Bytes += l.pages[i].bytes
	}
	return info
}

// Layer describes a layer, with one request.
func (r *Repo) Layer(ctx context.Context, d Digest) (LayerInfo, error) {
	l, err := r.layer(ctx, d)
	if err != nil {
		return LayerInfo{}, err
	}
	return l.info(), nil
}

// layer reads a layer that something refers to.
func (r *Repo) layer(ctx context.Context, d Digest) (*layer, error) {
	key := layerKey(d)
	data, err := r.get(ctx, key, maxLayer)
	if errors.Is(err, store.ErrNotFound) {
		return nil, r.damaged(key, errMissing)
	} else if err != nil {
		return nil, err
	}
	l, err := decodeLayer(data)
	if err != nil {
		return nil, r.damaged(key, err)
	}
	if l.digest != d {
		return nil, r.damaged(key, errors.New("it does not match its digest"))
	}
	return l, nil
}

// pageParts lists the index part and the location part of each page.
func pageParts(refs []pageRef) []Chunk {
	chunks := make([]Chunk, 0, 2*len(refs))
	for i := range refs {
		chunks = append(chunks, refs[i].index, refs[i].locations)
	}
	return chunks
}

// readPages fetches and decodes some of a layer's pages.
func (r *Repo) readPages(ctx context.Context, src ChunkSource, owner Digest, refs []pageRef) ([]*page, error) {
	parts, err := src.ReadChunks(ctx, pageParts(refs))
	if err != nil {
		return nil, err
	}
	pages := make([]*page, len(refs))
	for i := range refs {
		if pages[i], err = refs[i].decode(parts[2*i], parts[2*i+1]); err != nil {
			return nil, r.damaged(layerKey(owner), err)
		}
	}
	return pages, nil
}

func (ref *pageRef) decode(index, locations []byte) (*page, error) {
	p, err := decodeIndex(index)
	if err != nil {
		return nil, err
	}
	if !ref.describes(p) {
		return nil, errors.New("a page differs from what the root says of it")
	}
	return p, p.decodeLocations(locations)
}

func (ref *pageRef) describes(p *page) bool {
	return int64(len(p.extents)) == ref.extents && p.extents[len(p.extents)-1].End() == ref.end-ref.start
}

func (r *Repo) checkLayerExists(ctx context.Context, d Digest) error {
	_, err := r.store.Get(ctx, layerKey(d), 0, 1)
	if errors.Is(err, store.ErrNotFound) {
		return r.damaged(layerKey(d), errMissing)
	}
	return err
}
