package repo

import "errors"

// A layer's index is cut into pages. Each page is stored as two chunks, with
// all numbers as unsigned LEB128. The index part is in the hash chain:
//
//	chunk count, then per chunk: digest (32) | size
//	extent count, then per extent: gap | length | chunk number | skip
//
// A gap counts from the end of the previous extent and is 0 for the first, so
// equal runs of extents give equal pages wherever they lie. Chunks count from 1;
// number 0 means zeros, and has no skip. The location part is outside the chain:
//
//	pack count, then per pack: ID (16)
//	per chunk: pack number | offset, or 0 if it follows the previous | stored size
const (
	minPageExtents = 64
	maxPageExtents = 768 // keeps both parts within MaxChunk
)

// page is a decoded page. It is shared, and never changes.
type page struct {
	extents []Extent // offsets count from the page's start
	chunks  []Chunk
}

// endsPage picks page boundaries by content, for about 256 extents a page.
func endsPage(last Extent, count int) bool {
	if count >= maxPageExtents {
		return true
	}
	return count >= minPageExtents && last.Chunk != nil && le.Uint32(last.Chunk.Digest[8:])%192 == 0
}

// encodeIndex returns a page's index part, and its chunks in numbered order.
func encodeIndex(extents []Extent) ([]byte, []*Chunk) {
	var chunks []*Chunk
	numbers := map[Digest]int{}
	body := appendNumbers(nil, len(extents))
	end := extents[0].Offset
	for _, e := range extents {
		body = appendNumbers(body, e.Offset-end, e.Length)
		end = e.End()
		if e.Chunk == nil {
			body = append(body, 0)
			continue
		}
		if numbers[e.Chunk.Digest] == 0 {
			chunks = append(chunks, e.Chunk)
			numbers[e.Chunk.Digest] = len(chunks)
		}
		body = appendNumbers(body, int64(numbers[e.Chunk.Digest]), e.Skip)
	}
	out := appendNumbers(nil, len(chunks))
	for _, c := range chunks {
		out = appendIdentity(out, c)
	}
	return append(out, body...), chunks
}

// decodeIndex reads an index part. Its chunks have no locations yet.
func decodeIndex(data []byte) (*page, error) {
	s := scanner{rest: data}
	p := &page{chunks: make([]Chunk, s.count("chunk", len(Digest{}), maxPageExtents))}
	for i := range p.chunks {
		s.identity(&p.chunks[i])
	}
	p.extents = make([]Extent, s.count("extent", 3, maxPageExtents))
	var end int64
	for i := range p.extents {
		e := &p.extents[i]
		e.Offset = end + s.number("gap", 0, MaxVolume-end)
		e.Length = s.number("length", 1, MaxVolume-e.Offset)
		if n := s.number("chunk number", 0, int64(len(p.chunks))); n > 0 {
			e.Chunk = &p.chunks[n-1]
			e.Skip = s.number("skip", 0, int64(e.Chunk.Size)-e.Length)
		}
		end = e.End()
	}
	if len(p.extents) == 0 || p.extents[0].Offset != 0 {
		s.fail(errors.New("a page must start with an extent"))
	}
	return p, s.finish()
}

func encodeLocations(chunks []*Chunk) []byte {
	var packs packList
	var body []byte
	var previous *Chunk
	for _, c := range chunks {
		body = packs.appendLocation(body, c, previous)
		previous = c
	}
	return append(packs.appendTo(nil), body...)
}

// decodeLocations fills in where the page's chunks lie.
func (p *page) decodeLocations(data []byte) error {
	s := scanner{rest: data}
	packs := s.packs()
	var previous *Chunk
	for i := range p.chunks {
		s.location(packs, &p.chunks[i], previous)
		previous = &p.chunks[i]
	}
	return s.finish()
}
