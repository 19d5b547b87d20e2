package extfs_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/internal/extfs"
)

// makeDisks makes one with extents and a journal to replay, and one with block maps.
const makeDisks = `PATH=$PATH:/sbin; mkdir -p root/a/b; cd root; seq 9000 >a/file; ln -s a short; ln -s $(printf 'long/%.0s' {1..20}) long
	for i in {0..9}; do echo $i | dd of=sparse bs=2k seek=$((i * 150)) status=none; done; cd ..
	mke2fs -q -t ext4 -b 1024 -N 32 -d root new 3M; mke2fs -q -t ext2 -b 1024 -N 32 -d root old 1M
	printf 'jo\njw -b 3000,3001 root/a/file\njw -r 3001\njc\n' | debugfs -w -f - new`

func seeds(t testing.TB) (disks [][]byte) {
	if _, err := exec.LookPath("/sbin/debugfs"); err != nil {
		t.Skip("SKIPPED: e2fsprogs is not installed")
	}
	cmd := exec.Command("bash", "-ec", makeDisks)
	cmd.Dir = t.TempDir()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	for _, name := range []string{"new", "old"} {
		disk, err := os.ReadFile(filepath.Join(cmd.Dir, name))
		require.NoError(t, err)
		disks = append(disks, disk)
	}
	return disks
}

// memory is a disk that notes the offsets of the metadata that is read. A read outside it panics.
type memory struct {
	data []byte
	read map[int64]int
}

func (m memory) Size() int64 { return int64(len(m.data)) }

func (m memory) ReadAt(_ context.Context, p []byte, off int64) error {
	copy(p, m.data[off:off+int64(len(p))])
	if m.read != nil && len(p) <= 1024 {
		m.read[off] = len(p)
	}
	return nil
}

// explore reads all that a disk holds, and counts its files.
func explore(ctx context.Context, disk memory) (int, error) {
	f, err := extfs.Open(ctx, disk)
	seen, buf := map[uint32]bool{}, make([]byte, 32<<10)
	for left := []extfs.Name{{Inode: extfs.Root}}; len(left) > 0 && err == nil; left = left[1:] {
		var n *extfs.Inode
		if n, err = f.Inode(ctx, left[0].Inode); err != nil || seen[n.Number] {
			continue
		}
		switch seen[n.Number] = true; n.Mode {
		case fs.ModeDir:
			var d *extfs.Directory
			if d, err = f.Directory(ctx, n); err == nil {
				left = append(left, d.Names...)
			}
		case fs.ModeSymlink:
			_, err = f.Target(ctx, n)
		case 0:
			var c *extfs.Content
			if c, err = f.Content(ctx, n); err == nil {
				part := buf[:min(int64(len(buf)), c.Size)]
				err = errors.Join(c.ReadAt(ctx, part, 0), c.ReadAt(ctx, part, c.Size-int64(len(part))))
			}
		}
	}
	return len(seen), err
}

// FuzzDamage overwrites bytes of the metadata. An edit is its place, in two bytes, and its value.
func FuzzDamage(f *testing.F) {
	disks := seeds(f)
	places := make([][]int64, len(disks))
	for i, disk := range disks {
		read := map[int64]int{}
		count, err := explore(f.Context(), memory{disk, read})
		require.NoError(f, err)
		require.Equal(f, 8, count)
		for off, length := range read {
			used := len(bytes.TrimRight(disk[off:][:length], "\x00"))
			for at := range min(used+8, length, 360) {
				places[i] = append(places[i], off+int64(at))
			}
		}
		slices.Sort(places[i])
	}
	random := rand.NewChaCha8([32]byte{})
	for i := range 300 {
		edits := make([]byte, 3*(1+i%20))
		_, _ = random.Read(edits)
		f.Add(uint8(i), edits)
	}
	f.Fuzz(func(t *testing.T, which uint8, edits []byte) {
		disk, places := disks[int(which)%len(disks)], places[int(which)%len(disks)]
		for ; len(edits) >= 3; edits = edits[3:] {
			at := places[int(binary.LittleEndian.Uint16(edits))%len(places)]
			defer func(old byte) { disk[at] = old }(disk[at])
			disk[at] = edits[2]
		}
		if _, err := explore(t.Context(), memory{data: disk}); err != nil && !errors.Is(err, extfs.ErrLimit) {
			require.ErrorIs(t, err, extfs.ErrFormat)
		}
	})
}
