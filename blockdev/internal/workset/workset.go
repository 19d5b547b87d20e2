// Package workset records and encodes what a snapshot's first moments read.
package workset

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"aenv/repo"
)

// All numbers are unsigned LEB128, and gaps and lengths count pages.
//
//	"AENVWSET" | version
//	per stage, of two: volume count
//	  per volume, by name: name length | name | range count
//	    per range: gap since the previous range | length
const (
	magic   = "AENVWSET"
	version = 1

	page       = 4096
	maxPages   = 1 << 16 // in all ranges together
	maxVolumes = 64
	maxName    = 64
	// MaxEncoded bounds the bytes of an encoded set.
	MaxEncoded = 1 << 20
)

// Stage holds sorted, disjoint ranges of whole pages, by volume name.
type Stage map[string][]repo.Range

// Set is a working set.
type Set struct {
	First Stage // what every run reads
	Later Stage // what a typical run reads next
}

// Encode returns the stored form.
func (s Set) Encode() []byte {
	out := binary.AppendUvarint([]byte(magic), version)
	for _, stage := range []Stage{s.First, s.Later} {
		out = binary.AppendUvarint(out, uint64(len(stage)))
		for _, name := range slices.Sorted(maps.Keys(stage)) {
			out = append(binary.AppendUvarint(out, uint64(len(name))), name...)
			out = binary.AppendUvarint(out, uint64(len(stage[name])))
			var end int64
			for _, r := range stage[name] {
				out = binary.AppendUvarint(out, uint64((r.Offset-end)/page))
				out = binary.AppendUvarint(out, uint64(r.Length/page))
				end = r.End()
			}
		}
	}
	return out
}

// Decode reads the stored form. Its ranges may lie outside their volumes.
func Decode(data []byte) (Set, error) {
	rest, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok {
		return Set{}, errors.New("it is no working set")
	}
	d := decoder{rest: rest, room: maxPages}
	d.number("version", version, version)
	s := Set{First: d.stage(), Later: d.stage()}
	if d.err == nil && len(d.rest) > 0 {
		d.err = fmt.Errorf("%d bytes follow its end", len(d.rest))
	}
	if d.err != nil {
		return Set{}, d.err
	}
	return s, nil
}

// decoder gives only zeros after its first error.
type decoder struct {
	rest []byte
	room int64 // pages
	err  error
}

func (d *decoder) number(what string, low, high int64) int64 {
	value, n := binary.Uvarint(d.rest)
	switch {
	case d.err != nil:
	case n <= 0:
		d.err = fmt.Errorf("its %s is cut short or too long", what)
	case high < low || value < uint64(low) || value > uint64(high):
		d.err = fmt.Errorf("its %s is %d, and must be from %d to %d", what, value, low, high)
	default:
		d.rest = d.rest[n:]
		return int64(value)
	}
	return 0
}

func (d *decoder) stage() Stage {
	stage := Stage{}
	for range d.number("volume count", 0, maxVolumes) {
		n := d.number("name length", 1, min(maxName, int64(len(d.rest))-1))
		n = min(n, int64(len(d.rest)))
		name := string(d.rest[:n])
		d.rest = d.rest[n:]
		stage[name] = d.ranges()
	}
	return stage
}

func (d *decoder) ranges() []repo.Range {
	const limit = repo.MaxVolume / page
	ranges := make([]repo.Range, d.number("range count", 0, min(d.room, int64(len(d.rest)/2))))
	var end int64
	for i := range ranges {
		start := end + d.number("gap", 0, limit-end)
		length := d.number("length", 1, min(d.room, limit-start))
		ranges[i] = repo.Range{Offset: start * page, Length: length * page}
		end, d.room = start+length, d.room-length
	}
	return ranges
}

// Widen grows sorted ranges to multiples of grain, cuts them off at size, and
// joins those that then lie at most gap apart.
func Widen(ranges []repo.Range, grain, gap, size int64) []repo.Range {
	var out []repo.Range
	for _, r := range ranges {
		start, end := r.Offset/grain*grain, min((r.End()+grain-1)/grain*grain, size)
		if n := len(out) - 1; start >= end {
			break
		} else if n >= 0 && start <= out[n].End()+gap {
			out[n].Length = max(out[n].End(), end) - out[n].Offset
		} else {
			out = append(out, repo.Range{Offset: start, Length: end - start})
		}
	}
	return out
}
