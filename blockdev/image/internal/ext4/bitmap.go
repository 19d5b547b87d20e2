package ext4

import "math/bits"

const pageBits = 8 * blockSize

// bitmap is a set of addresses. Pages without a member take no memory.
type bitmap []*[blockSize]byte

var emptyPage [blockSize]byte

func newBitmap(size uint32) bitmap { return make(bitmap, ceilDiv(size, pageBits)) }

func (m bitmap) set(start, n uint32) {
	for n > 0 {
		page := &m[start/pageBits]
		if *page == nil {
			*page = new([blockSize]byte)
		}
		count := min(n, pageBits-start%pageBits)
		setBits((*page)[:], start%pageBits, count)
		start, n = start+count, n-count
	}
}

// isClear reports whether none of n addresses is set. Either n is 1, or the
// range is whole bytes within a page.
func (m bitmap) isClear(start, n uint32) bool {
	if n == 1 {
		return m.bytes(start, 8)[0]>>(start%8)&1 == 0
	}
	return string(m.bytes(start, n)) == string(emptyPage[:n/8])
}

// bytes returns a range of whole bytes within a page, for reading only.
func (m bitmap) bytes(start, n uint32) []byte {
	page := m[start/pageBits]
	if page == nil {
		page = &emptyPage
	}
	return page[start%pageBits/8:][:n/8]
}

func setBits(b []byte, start, n uint32) {
	for i, end := start, start+n; i < end; {
		if i%8 == 0 && end-i >= 8 {
			b[i/8] = 0xff
			i += 8
		} else {
			b[i/8] |= 1 << (i % 8)
			i++
		}
	}
}

// countBits returns how many bits are set, and the position after the last of them.
func countBits(b []byte) (count, end uint32) {
	for i, x := range b {
		if x != 0 {
			count += uint32(bits.OnesCount8(x))
			end = uint32(8*i + bits.Len8(x))
		}
	}
	return count, end
}
