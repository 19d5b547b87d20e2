package guestmem

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/stretchr/testify/require"
)

const (
	infoAt, structsAt = 0x1000, 0x200000
	description       = `SYMBOL(init_top_pgt)=ffffffff80012000
NUMBER(phys_base)=-65536
NUMBER(pgtable_l5_enabled)=0
SYMBOL(mem_section)=6000
SIZE(mem_section)=16
OFFSET(mem_section.section_mem_map)=0
NUMBER(SECTION_SIZE_BITS)=27
SIZE(page)=64
OFFSET(page.compound_head)=8
OFFSET(page.private)=40
OFFSET(page._mapcount)=48
OFFSET(page._refcount)=52
NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-129
`
	// high is the first page of the file that lies above the gap.
	high = gapStart / pageSize
)

// memory is the start of a guest's, with one block of pages below the gap and one above.
type memory []byte

func newMemory(text string) memory {
	m := make(memory, 4<<20)
	le.PutUint32(m[infoAt+4:], uint32(len(text)))
	copy(m[infoAt+12:], "VMCOREINFO\x00\x00"+text)
	for at, word := range map[int]uint64{
		0x2000: 0x3001, 0x3000: 0x4001, 0x4000: 0x5001, 0x5000 + 6*8: 0x6001, 0x5000 + 7*8: 0x7001, // small pages
		0x4000 + 8: structsAt | 0x81, 0x4000 + 33*8: structsAt | 0x81, // both blocks have the same structs
		0x6000: 0x7000, 0x7000: structsAt | 3, 0x7000 + 32*16: structsAt | 3,
	} {
		le.PutUint64(m[at:], word)
	}
	for i := range blockPages {
		m.set(i, -1, 1, 0)
	}
	return m
}

func (m memory) set(page int, kind, refs int32, order uint64) {
	s := m[structsAt+64*page:]
	le.PutUint64(s[40:], order)
	le.PutUint32(s[48:], uint32(kind))
	le.PutUint32(s[52:], uint32(refs))
}

func (m memory) free(first int, order uint64) {
	for i := range 1 << order {
		m.set(first+i, -1, 0, 0)
	}
	m.set(first, -129, 0, order)
}

func (m memory) read(p []byte, off int64) error {
	if off+int64(len(p)) > int64(len(m)) {
		return errors.New("past the end")
	}
	copy(p, m[off:])
	return nil
}

func everything() *roaring.Bitmap {
	pages := roaring.New()
	pages.AddRange(0, high+2*blockPages)
	return pages
}

func TestOnlyWholeFreeRunsCount(t *testing.T) {
	m := newMemory(description)
	m.free(3, 0)
	m.free(8, 2)
	m.free(17, 1) // not aligned
	m.free(32, 3)
	m.set(36, -1, 1, 0) // is being split
	m.free(48, 1)
	m[structsAt+64*49+8] = 1 // the tail of a compound page
	m.set(64, -129, 0, 77)   // has no order yet
	m.set(65, -1, 0, 0)      // on the list of a CPU

	free, err := Free(m.read, infoAt, everything())
	require.NoError(t, err)
	require.Equal(t, []uint32{3, 8, 9, 10, 11, high + 3, high + 8, high + 9, high + 10, high + 11}, free.ToArray())

	free, err = Free(m.read, infoAt, roaring.BitmapOf(4, 10))
	require.NoError(t, err)
	require.Equal(t, []uint32{10}, free.ToArray())
}

func TestAnUnknownKernelHasNoFreePages(t *testing.T) {
	for want, text := range map[string]string{
		"it has no SYMBOL(init_top_pgt)": strings.Replace(description, "init_top", "swapper", 1),
		"impossible sizes":               strings.Replace(description, "SIZE(page)=64", "SIZE(page)=48", 1),
	} {
		_, err := Free(newMemory(text).read, infoAt, everything())
		require.ErrorContains(t, err, want)
	}
	_, err := Free(newMemory(description).read, infoAt+8, everything())
	require.ErrorContains(t, err, "not where the guest said")
}

func TestAGuestsLiesStayWithinThePagesAskedAbout(t *testing.T) {
	rng, asked := rand.New(rand.NewPCG(1, 2)), roaring.BitmapOf(1, 600, high+5)
	for range 200 {
		m := newMemory(description)
		m.free(0, maxOrder)
		for range 4 {
			at := []int{infoAt + rng.IntN(len(description)), 0x2000 + rng.IntN(6)*pageSize + rng.IntN(16)}[rng.IntN(2)]
			m[at] = []byte{byte(rng.Uint32()), '0' + byte(rng.IntN(10)), '-'}[rng.IntN(3)]
		}
		if free, err := Free(m.read, infoAt, asked); err == nil {
			require.True(t, roaring.AndNot(free, asked).IsEmpty())
		}
	}
}
