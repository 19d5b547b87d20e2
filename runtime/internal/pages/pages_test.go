package pages

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"aenv/runtime"
)

// mapped makes this process a VMM: it maps a file privately, in two pieces.
type mapped struct {
	pieces [2][]byte
	base   []byte
	memory Memory
}

func newMapped(t *testing.T, pages int64) *mapped {
	m := &mapped{base: bytes.Repeat([]byte{0xaa}, int(pages*pageSize))}
	path := filepath.Join(t.TempDir(), "guest memory")
	require.NoError(t, os.WriteFile(path, m.base, 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	half := len(m.base) / 2
	m.memory = Memory{File: path, Size: int64(len(m.base)), Breaks: []int64{int64(half), 1 << 40}}
	for i := range m.pieces {
		m.pieces[i], err = unix.Mmap(int(file.Fd()), int64(i*half), half, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(m.pieces[i])) })
	}
	return m
}

func (m *mapped) page(index int64) []byte {
	half := int64(len(m.pieces[0]))
	return m.pieces[index*pageSize/half][index*pageSize%half:][:pageSize]
}

// capture applies a capture to image and returns the pages in it.
func capture(t *testing.T, tracker *Tracker, how runtime.Capture, image []byte) map[int64]bool {
	how.Memory = filepath.Join(t.TempDir(), "memory")
	extents, err := tracker.Capture(t.Context(), how)
	require.NoError(t, err)
	data, err := os.ReadFile(how.Memory)
	require.NoError(t, err)
	pages := map[int64]bool{}
	var end int64
	for _, e := range extents {
		require.GreaterOrEqual(t, e.Offset, end)
		end = e.Offset + e.Length
		copy(image[e.Offset:end], data[e.FileOffset:])
		for offset := e.Offset; offset < end; offset += pageSize {
			pages[offset/pageSize] = true
		}
	}
	require.Len(t, data, len(pages)*int(pageSize), "the file is not packed")
	return pages
}

func TestCapturesHoldExactlyWhatChanged(t *testing.T) {
	const pages = 3000
	m := newMapped(t, pages)
	tracker := NewTracker(os.Getpid(), m.memory)
	random := rand.New(rand.NewPCG(1, 2))
	image, ever := bytes.Clone(m.base), map[int64]bool{}
	for round := range 8 {
		changed := map[int64]bool{}
		for range round * 20 {
			for first, i := random.Int64N(pages), random.Int64N(30); i >= 0; i-- {
				index := (first + i) % pages
				copy(m.page(index), bytes.Repeat([]byte{byte(round - 1)}, int(pageSize))) // zeros first
				changed[index], ever[index] = true, true
			}
		}
		how := runtime.Capture{Cumulative: round == 5, Last: round == 7}
		if how.Cumulative {
			image, changed = bytes.Clone(m.base), ever
		}
		require.Equal(t, changed, capture(t, tracker, how, image))
		require.True(t, bytes.Equal(bytes.Join(m.pieces[:], nil), image))
	}
}

func TestFailedCaptureLosesNothing(t *testing.T) {
	m := newMapped(t, 62)
	tracker := NewTracker(os.Getpid(), m.memory)
	m.page(3)[0]++
	capture(t, tracker, runtime.Capture{}, m.base)
	m.page(40)[0]++
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := tracker.Capture(ended, runtime.Capture{Memory: filepath.Join(t.TempDir(), "memory")})
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, map[int64]bool{3: true, 40: true}, capture(t, tracker, runtime.Capture{}, m.base))

	_, err = NewTracker(os.Getpid(), Memory{File: "/other", Size: pageSize}).Capture(t.Context(), runtime.Capture{})
	require.ErrorContains(t, err, "maps no memory file")
}

// Firecracker's balloon maps zeros over freed pages, which the guest may then use again.
func TestPagesOverTheFile(t *testing.T) {
	m := newMapped(t, 40)
	for _, index := range []int64{0, 1, 7, 19, 20, 39} {
		_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&m.page(index)[0]), uintptr(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_FIXED|unix.MAP_ANON|unix.MAP_PRIVATE)
		require.NoError(t, err)
	}
	want := map[int64]bool{0: true, 5: true, 19: true, 20: true, 39: true}
	for index := range want {
		m.page(index)[9] = byte(index + 1)
	}
	require.Equal(t, want, capture(t, NewTracker(os.Getpid(), m.memory), runtime.Capture{}, m.base))
	for index := range want {
		require.Equal(t, m.page(index), m.base[index*pageSize:][:pageSize])
	}
}

// The pattern has more runs than one PAGEMAP_SCAN returns.
func TestBothScansAgree(t *testing.T) {
	const pages = 20000
	m := newMapped(t, pages)
	mappings, err := findMemory(os.Getpid(), m.memory)
	require.NoError(t, err)
	var want []span
	for index := int64(0); index < pages/2; index += 2 {
		m.page(index)[0] = m.page(index + 1)[0]
		want = append(want, mappings[0].slice(index*pageSize, pageSize))
	}
	pagemap, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	defer pagemap.Close()

	found, err := scanEntries(pagemap, mappings[0])
	require.NoError(t, err)
	require.Equal(t, want, found)
	found, err = scanRanges(pagemap, mappings[0])
	if errors.Is(err, unix.ENOTTY) {
		t.Skip("SKIPPED: this kernel has no PAGEMAP_SCAN")
	}
	require.NoError(t, err)
	require.Equal(t, want, found)
}
