package runtime_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime"
)

// suite is what every plug-in has to do. Most cases restore one template.
type suite struct {
	*host
	template   image
	cumulative image  // a later capture of the same boot
	random     string // what both hold in /dev/shm/random
}

func TestConformance(t *testing.T) {
	s := &suite{host: newHost(t)}
	s.makeTemplate(t)
	before := checksum(t, s.template.memory)

	t.Run("Generations", s.generations)
	t.Run("CapturesOfOneRun", s.capturesOfOneRun)
	t.Run("CumulativeFromBoot", s.cumulativeFromBoot)
	t.Run("Clones", s.clones)
	t.Run("StaleConnection", s.staleConnection)
	t.Run("Attach", s.attach)
	t.Run("Spare", s.spare)
	t.Run("Confinement", s.confinement)
	t.Run("OutOfMemory", s.outOfMemory)
	t.Run("FreedMemory", s.freedMemory)
	t.Run("Patched", s.patched)
	t.Run("SmallFaults", s.smallFaults)
	t.Run("StuckVCPU", s.stuckVCPU)
	t.Run("Death", s.death)
	t.Run("BadState", s.badState)
	t.Run("BadSpec", s.badSpec)
	t.Run("CanRestore", s.canRestore)
	t.Run("LargeGuest", s.largeGuest)

	require.Equal(t, before, checksum(t, s.template.memory), "a VM changed its memory file")
}

// startCounter leaves a process that counts in its memory, and turns write-back
// off: both the periodic kind and that of a disk with no share of the dirty limit.
const startCounter = `echo 0 >/proc/sys/vm/dirty_writeback_centisecs
echo 90 >/sys/block/vda/bdi/min_ratio
exec 3<> <(:) 4<> <(:)
while read -r <&3; do echo $((++n)) >&4; done &>/dev/null &
echo $! >/run/counter`

func (m *machine) count() string {
	return m.run(`read -r pid </run/counter; echo >/proc/$pid/fd/3; read -r n </proc/$pid/fd/4; printf $n`)
}

// writeRandom fills a file in the guest's memory, and returns its first 256 KiB.
func (m *machine) writeRandom(name string, mebibytes int) string {
	return m.run(`dd if=/dev/urandom of=/dev/shm/%s bs=1M count=%d iflag=fullblock; dd if=/dev/shm/%[1]s bs=256K count=1`, name, mebibytes)
}

func (m *machine) requireFile(name, want string) {
	m.t.Helper()
	require.True(m.t, want == m.run(`dd if=/dev/shm/%s bs=256K count=1`, name), "%s has other content", name)
}

func (s *suite) makeTemplate(t *testing.T) {
	m := s.start(t, s.blank(t, 1, 192)) // a guest reports free pages only while it has 64 MiB of them
	m.run(startCounter)
	s.random = m.writeRandom("random", 1)

	_, err := m.Capture(m.ctx, newCapture(t, runtime.Capture{}))
	require.ErrorContains(t, err, "not frozen")
	require.NoError(t, m.Freeze(m.ctx))
	_, err = m.Capture(m.ctx, runtime.Capture{State: filepath.Join(t.TempDir(), "state"), Memory: m.spec.Memory})
	require.ErrorIs(t, err, fs.ErrExist)
	brief, cancel := context.WithTimeout(m.ctx, 300*time.Millisecond)
	defer cancel()
	require.Error(t, m.client.Health(brief), "a frozen guest answered")
	require.NoError(t, m.Thaw(m.ctx))
	require.Equal(t, "1", m.count())

	s.template = m.merge(m.capture(runtime.Capture{}))
	require.NoError(t, m.Thaw(m.ctx))
	require.Equal(t, "2", m.count())
	s.cumulative = m.merge(m.capture(runtime.Capture{Cumulative: true}))

	require.NoError(t, m.Stop())
	require.NoError(t, m.Err())
	require.NoError(t, m.Stop(), "a second Stop")
	require.NoDirExists(t, fmt.Sprint("/proc/", m.PID()))
	require.ErrorContains(t, m.Thaw(m.ctx), "stopped")
}

func (s *suite) generations(t *testing.T) {
	from, unsynced := s.template, ""
	for generation := range 3 {
		m := s.start(t, from)
		require.Equal(t, fmt.Sprint(generation+2), m.count())
		line := rand.Text() + "\n"
		unsynced += line
		require.Equal(t, unsynced, m.run(`printf %q >>/unsynced; cat /unsynced`, line))
		if generation == 1 {
			m.requireFile("random", s.random)
			m.run(`dd if=/dev/zero of=/dev/shm/random bs=1M count=1 conv=notrunc`)
		}
		from = m.pause()
	}
	require.False(t, fileContains(t, from.disks[0], unsynced[:16]), "the file was synced, so this proves nothing")

	m := s.start(t, from)
	require.Equal(t, "5", m.count())
	m.requireFile("random", string(make([]byte, len(s.random))))
	require.Equal(t, unsynced, m.run(`sync; echo 3 >/proc/sys/vm/drop_caches; cat /unsynced`))
	require.True(t, fileContains(t, m.spec.Disks[0], unsynced))
	require.Equal(t, "write back\n", m.run(`cat /sys/block/vda/queue/write_cache`), "the disk takes no flushes")

	dump := t.TempDir()
	require.NoError(t, m.Freeze(m.ctx))
	require.NoError(t, m.Dump(m.ctx, dump))
	files, err := filepath.Glob(dump + "/*")
	require.NoError(t, err)
	require.True(t, fileContains(t, files[0], unsynced), "the dump lacks the guest's memory")
}

func (s *suite) capturesOfOneRun(t *testing.T) {
	m := s.start(t, s.template)
	big := m.writeRandom("big", 12)
	first := m.capture(runtime.Capture{})
	require.Greater(t, first.bytes, int64(12*mib))
	require.Less(t, first.bytes, int64(24*mib))

	require.NoError(t, m.Thaw(m.ctx))
	m.run(`dd if=/dev/zero of=/dev/shm/big bs=64K seek=16 count=1 conv=notrunc`)
	second := m.capture(runtime.Capture{})
	require.Less(t, second.bytes, int64(6*mib))
	m.requireMemory(m.merge(first, second))

	// Both are thrown away.
	require.NoError(t, m.Thaw(m.ctx))
	require.Equal(t, "2", m.count())
	cumulative := m.capture(runtime.Capture{Cumulative: true})
	require.Less(t, cumulative.bytes, int64(32*mib))
	require.NoError(t, m.Thaw(m.ctx))
	require.Equal(t, "3", m.count())
	last := m.capture(runtime.Capture{Last: true})
	require.Less(t, last.bytes, int64(6*mib))
	merged := m.merge(cumulative, last)
	m.requireMemory(merged)
	require.NoError(t, m.Stop())

	m = s.start(t, merged)
	require.Equal(t, "4", m.count())
	m.requireFile("big", big)
}

func (s *suite) cumulativeFromBoot(t *testing.T) {
	m := s.start(t, s.cumulative)
	require.Equal(t, "3", m.count())
	m.requireFile("random", s.random)
}

// requireMemory compares an image with the RAM of a restored and frozen VM. It does not read the holes
// that the balloon has left, which would fill them with pages that a cumulative capture then takes.
func (m *machine) requireMemory(want image) {
	m.t.Helper()
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", m.PID()))
	require.NoError(m.t, err)
	var address int64
	fromFile := make([]bool, want.memoryMiB*mib/page)
	for line := range strings.Lines(string(maps)) {
		if strings.HasSuffix(line, " /memory\n") {
			var end, offset int64
			_, err = fmt.Sscanf(line, "%x-%x rw-p %x", &address, &end, &offset)
			require.NoError(m.t, err)
			for address -= offset; address+offset < end; offset += page {
				fromFile[offset/page] = true
			}
		}
	}
	read := func(path string) func(data []byte, at int64) []byte {
		f, err := os.Open(path)
		require.NoError(m.t, err)
		m.t.Cleanup(func() { f.Close() })
		return func(data []byte, at int64) []byte {
			_, err := f.ReadAt(data, at)
			require.NoError(m.t, err)
			return data
		}
	}
	const presentOrSwapped = 3 << 62
	entries := read(fmt.Sprintf("/proc/%d/pagemap", m.PID()))(make([]byte, 8*len(fromFile)), address/page*8)
	ram, file, a, b := read(fmt.Sprintf("/proc/%d/mem", m.PID())), read(want.memory), make([]byte, page), make([]byte, page)
	for i, mapped := range fromFile {
		at, isHole := int64(i)*page, !mapped && binary.NativeEndian.Uint64(entries[8*i:])&presentOrSwapped == 0
		if !isHole && !bytes.Equal(ram(a, address+at), file(b, at)) {
			require.True(m.t, m.dropped(address+at, a, at), "the captures differ from RAM at %#x", at)
		}
	}
}

func (s *suite) clones(t *testing.T) {
	a, b := s.start(t, s.template), s.start(t, s.template)
	const uuid = `cat /proc/sys/kernel/random/uuid`
	require.NotEqual(t, a.run(uuid), b.run(uuid))
	require.Equal(t, "2", a.count())
	require.Equal(t, "3", a.count())
	a.writeRandom("random", 1)
	a.run(`echo >/mine; sync`)
	require.Equal(t, "2", b.count())
	b.requireFile("random", s.random)
	b.run(`sync; echo 3 >/proc/sys/vm/drop_caches; test ! -e /mine`)
}

// largeGuest has memory on both sides of the gap below 4 GiB, two CPUs and
// the most disks.
func (s *suite) largeGuest(t *testing.T) {
	blank := s.blank(t, 2, 4608)
	for i := range int64(5) {
		blank.disks = append(blank.disks, sparseFile(t, (i+1)*mib))
	}
	m := s.start(t, blank)
	m = s.start(t, m.pause())
	require.Equal(t, "32768\n2048\n4096\n6144\n8192\n10240\n0-1\n", m.run(`cat /sys/block/vd?/size /sys/devices/system/cpu/online`))
	m.capture(runtime.Capture{})
	require.NoError(t, m.Thaw(m.ctx))
	early := m.writeRandom("early", 1)
	cumulative := m.capture(runtime.Capture{Cumulative: true})
	require.NoError(t, m.Thaw(m.ctx))
	late := m.writeRandom("late", 1)
	diff := m.capture(runtime.Capture{})
	for _, l := range []layer{cumulative, diff} {
		require.Greater(t, l.extents[len(l.extents)-1].Offset, int64(4<<30))
	}
	merged := m.merge(cumulative, diff)
	require.NoError(t, m.Stop())

	m = s.start(t, merged)
	m.requireFile("early", early)
	m.requireFile("late", late)
}

func checksum(t *testing.T, path string) uint32 {
	f, err := os.Open(path)
	require.NoError(t, err)
	defer f.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	require.NoError(t, err)
	return sum.Sum32()
}

func fileContains(t *testing.T, path, text string) bool {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return bytes.Contains(data, []byte(text))
}
