// Package guestmem finds the free pages in the memory of a frozen x86-64 Linux.
//
// It follows the kernel's own description of its structures, VMCOREINFO, as a crash
// dump's filter does. The guest is not trusted: all work is bounded by the pages
// that are asked about, and a lie costs the guest only its own data.
package guestmem

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/RoaringBitmap/roaring/v2"
)

const (
	pageSize = 4096
	// A run of free pages never crosses a multiple of blockPages.
	maxOrder   = 10
	blockPages = 1 << maxOrder
	// Both VMMs leave addresses from gapStart to gapEnd to devices. Past lastMapped they differ.
	gapStart, gapEnd, lastMapped = 3 << 30, 4 << 30, 256 << 30

	kernelText = 0xffffffff80000000
)

var le = binary.LittleEndian

// Reader fills p from an offset in the file of a guest's memory.
type Reader func(p []byte, off int64) error

// kernel is what VMCOREINFO says.
type kernel struct {
	read                               Reader
	root, levels                       uint64 // of the page tables
	sections, sectionSize, sectionBits uint64
	sectionMap                         uint64 // this and the next are offsets in structures
	refs, kind, order, head            uint64
	pageBytes                          uint64 // of a struct page
	buddy                              uint32 // the kind of a free run's first page
}

// Free returns those of the pages that are in the kernel's free lists. Pages count
// from the start of the file, and info is the physical address of VMCOREINFO. Pages
// whose state cannot be read count as used.
func Free(read Reader, info uint64, pages *roaring.Bitmap) (*roaring.Bitmap, error) {
	k := &kernel{read: read}
	if err := k.describe(info); err != nil {
		return nil, fmt.Errorf("the guest kernel's description of itself: %w", err)
	}
	free, structs := roaring.New(), make([]byte, blockPages*k.pageBytes)
	for next := pages.NextValue(0); next >= 0 && next < (lastMapped-gapEnd)/pageSize; {
		first := uint64(next) &^ (blockPages - 1)
		frame := first
		if frame >= gapStart/pageSize {
			frame += (gapEnd - gapStart) / pageSize
		}
		if k.readStructs(structs, frame) == nil {
			k.addFree(free, first, structs)
		}
		next = pages.NextValue(uint32(first + blockPages))
	}
	free.And(pages)
	return free, nil
}

func (k *kernel) describe(address uint64) error {
	const header = "VMCOREINFO\x00\x00"
	note := make([]byte, 12+len(header)+pageSize)
	if err := k.physical(note, address); err != nil {
		return err
	}
	text, ok := strings.CutPrefix(string(note[12:]), header)
	if !ok {
		return errors.New("it is not where the guest said")
	}
	text = "\n" + text[:min(len(text), int(le.Uint32(note[4:])))]
	var failed error
	value := func(name string) uint64 {
		_, rest, _ := strings.Cut(text, "\n"+name+"=")
		digits, _, _ := strings.Cut(rest, "\n")
		n, err := strconv.ParseInt(digits, 10, 64)
		number := uint64(n)
		if strings.HasPrefix(name, "SYMBOL") {
			number, err = strconv.ParseUint(digits, 16, 64)
		}
		if err != nil {
			failed = fmt.Errorf("it has no %s", name)
		}
		return number
	}
	k.root = value("SYMBOL(init_top_pgt)") - kernelText + value("NUMBER(phys_base)")
	k.levels = 4 + min(1, value("NUMBER(pgtable_l5_enabled)"))
	k.sections, k.sectionSize = value("SYMBOL(mem_section)"), value("SIZE(mem_section)")
	k.sectionBits, k.sectionMap = value("NUMBER(SECTION_SIZE_BITS)"), value("OFFSET(mem_section.section_mem_map)")
	k.refs, k.kind = value("OFFSET(page._refcount)"), value("OFFSET(page._mapcount)")
	k.order, k.head = value("OFFSET(page.private)"), value("OFFSET(page.compound_head)")
	k.pageBytes, k.buddy = value("SIZE(page)"), uint32(value("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)"))
	if failed == nil && (k.pageBytes < 8 || k.pageBytes > 256 || max(k.refs, k.kind, k.order, k.head) > k.pageBytes-8 ||
		k.sectionSize == 0 || k.sectionSize > pageSize || k.sectionBits < 12+maxOrder || k.sectionBits > 40) {
		return errors.New("it gives impossible sizes")
	}
	return failed
}

// readStructs reads the struct page of each page of the block that begins with a frame.
func (k *kernel) readStructs(p []byte, frame uint64) error {
	const hasMap, flags = 1 << 1, 1<<6 - 1
	section, perRoot := frame>>(k.sectionBits-12), pageSize/k.sectionSize
	var word [8]byte
	if err := k.virtual(word[:], k.sections+section/perRoot*8); err != nil {
		return err
	}
	if err := k.virtual(word[:], le.Uint64(word[:])+section%perRoot*k.sectionSize+k.sectionMap); err != nil {
		return err
	}
	if le.Uint64(word[:])&hasMap == 0 {
		return errors.New("a section has no pages")
	}
	return k.virtual(p, le.Uint64(word[:])&^flags+frame*k.pageBytes)
}

// addFree takes a run only if each of its pages looks free, since a vCPU may have
// been stopped halfway through splitting or joining it.
func (k *kernel) addFree(free *roaring.Bitmap, first uint64, structs []byte) {
	idle := func(i uint64, kind uint32) bool {
		page := structs[i*k.pageBytes:]
		return le.Uint32(page[k.kind:]) == kind && le.Uint32(page[k.refs:]) == 0 && page[k.head]&1 == 0
	}
	for i := uint64(0); i < blockPages; i++ {
		order := le.Uint64(structs[i*k.pageBytes+k.order:])
		if !idle(i, k.buddy) || order > maxOrder || i%(1<<order) != 0 {
			continue
		}
		end := i + 1
		for end < i+1<<order && idle(end, ^uint32(0)) {
			end++
		}
		if end == i+1<<order {
			free.AddRange(first+i, first+end)
		}
		i = end - 1
	}
}

// virtual reads through the kernel's page tables.
func (k *kernel) virtual(p []byte, address uint64) error {
	const present, large, frameBits = 1 << 0, 1 << 7, 1<<52 - pageSize
	for len(p) > 0 {
		entry, size := k.root, uint64(pageSize)<<(9*k.levels)
		for leaf := false; !leaf; leaf = size == pageSize || entry&large != 0 {
			size >>= 9
			var word [8]byte
			if err := k.physical(word[:], entry&frameBits+address/size%512*8); err != nil {
				return err
			}
			if entry = le.Uint64(word[:]); entry&present == 0 {
				return fmt.Errorf("address %#x is not mapped", address)
			}
		}
		n := min(uint64(len(p)), size-address%size)
		if err := k.physical(p[:n], entry&frameBits&^(size-1)+address%size); err != nil {
			return err
		}
		p, address = p[n:], address+n
	}
	return nil
}

func (k *kernel) physical(p []byte, address uint64) error {
	switch {
	case address < gapStart && address+uint64(len(p)) <= gapStart:
		return k.read(p, int64(address))
	case address >= gapEnd && address < lastMapped:
		return k.read(p, int64(address-gapEnd+gapStart))
	}
	return fmt.Errorf("address %#x is not in memory", address)
}
