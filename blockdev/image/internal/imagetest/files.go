// Package imagetest makes tars for tests, and checks file systems with e2fsck
// and the running kernel.
package imagetest

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const xattrPrefix = "SCHILY.xattr."

// File is a member of a tar.
type File struct {
	tar.Header
	Data []byte
}

func newFile(typ byte, name string, mode int64, link string) File {
	return File{Header: tar.Header{
		Typeflag: typ, Name: name, Mode: mode, Linkname: link, ModTime: time.Unix(1700000000, 0), Format: tar.FormatPAX,
	}}
}

// Reg returns a regular file.
func Reg(name, data string) File {
	f := newFile(tar.TypeReg, name, 0o644, "")
	f.Data = []byte(data)
	return f
}

// Dir returns a directory.
func Dir(name string) File { return newFile(tar.TypeDir, name, 0o755, "") }

// Symlink returns a symbolic link.
func Symlink(name, target string) File { return newFile(tar.TypeSymlink, name, 0o777, target) }

// Link returns a hard link.
func Link(name, target string) File { return newFile(tar.TypeLink, name, 0o644, target) }

// WithXattr returns f with one more extended attribute.
func (f File) WithXattr(name, value string) File {
	records := map[string]string{xattrPrefix + name: value}
	for k, v := range f.PAXRecords {
		records[k] = v
	}
	f.PAXRecords = records
	return f
}

// Tar archives files.
func Tar(t testing.TB, files ...File) []byte {
	t.Helper()
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, f := range files {
		f.Size = int64(len(f.Data))
		require.NoError(t, w.WriteHeader(&f.Header))
		_, err := w.Write(f.Data)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return buf.Bytes()
}

// ACL returns the attribute value of an ACL that agrees with mode and lets user read.
func ACL(mode int64, user uint32) string {
	const none = 1<<32 - 1
	value := []byte{2, 0, 0, 0}
	for _, e := range [][3]int64{{1, mode >> 6 & 7, none}, {2, 4, int64(user)}, {4, 5, none}, {16, mode >> 3 & 7, none}, {32, mode & 7, none}} {
		value = binary.LittleEndian.AppendUint64(value, uint64(e[0]|e[1]<<16|e[2]<<32))
	}
	return string(value)
}

// Capability is a value of security.capability that grants CAP_NET_RAW.
const Capability = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

// Bytes returns n bytes that do not compress.
func Bytes(rng *rand.Rand, n int) []byte {
	data := make([]byte, 0, n+8)
	for len(data) < n {
		data = binary.LittleEndian.AppendUint64(data, rng.Uint64())
	}
	return data[:n]
}

// Random returns a tree of n files of every kind, parents first.
func Random(rng *rand.Rand, n int) []File {
	files, dirs := []File{}, []string{""}
	for i := range n {
		name := dirs[rng.IntN(1+rng.IntN(len(dirs)))] + randomName(rng, i)
		f := randomFile(rng, name)
		if i > 0 && rng.IntN(12) == 0 {
			if target := files[rng.IntN(i)]; target.Typeflag != tar.TypeDir {
				f = File{Header: target.Header}
				f.Typeflag, f.Name, f.Linkname, f.PAXRecords = tar.TypeLink, name, target.Name, nil
			}
		}
		if f.Typeflag == tar.TypeDir && len(name) < 2000 {
			dirs = append(dirs, name+"/")
		}
		files = append(files, f)
	}
	return files
}

func randomName(rng *rand.Rand, i int) string {
	name := make([]byte, rng.IntN([]int{8, 8, 40, 249}[rng.IntN(4)]))
	for j := range name {
		name[j] = "abcXYZ._- \n\xc3\xa9\xff"[rng.IntN(14)]
	}
	return fmt.Sprintf("%d-%s", i, name)
}

func randomFile(rng *rand.Rand, name string) File {
	f := Reg(name, "")
	switch kind := rng.IntN(20); {
	case kind < 3:
		f = Dir(name)
	case kind < 5:
		f = Symlink(name, strings.Repeat("../é", 1000)[:[]int{1, 59, 60, 61, 4095}[rng.IntN(5)]])
	case kind < 6:
		f.Typeflag = tar.TypeFifo
	case kind < 7:
		f.Typeflag = []byte{tar.TypeChar, tar.TypeBlock}[rng.IntN(2)]
		f.Devmajor, f.Devminor = rng.Int64N(1<<rng.IntN(13)), rng.Int64N(1<<rng.IntN(21))
	default:
		f.Data = randomData(rng)
	}
	f.Uid, f.Gid = rng.IntN(1<<rng.IntN(33)), rng.IntN(1<<rng.IntN(33))
	f.ModTime = time.Unix(rng.Int64N(1<<33)-1<<30, rng.Int64N(1e9))
	if f.Typeflag != tar.TypeSymlink {
		f.Mode = rng.Int64N(0o10000)
	}
	return withRandomXattrs(rng, f)
}

func randomData(rng *rand.Rand) []byte {
	if rng.IntN(100) > 0 {
		return Bytes(rng, []int{0, 1, 4096, 65536, 65537, rng.IntN(9000), rng.IntN(9000), rng.IntN(9000)}[rng.IntN(8)])
	}
	data := Bytes(rng, rng.IntN(3<<20))
	for range rng.IntN(12) {
		at := rng.IntN(len(data) + 1)
		clear(data[at:min(at+140000, len(data))])
	}
	return data
}

func withRandomXattrs(rng *rand.Rand, f File) File {
	if rng.IntN(4) > 0 {
		return f
	}
	namespaces := []string{"trusted", "user"}
	if f.Typeflag != tar.TypeReg && f.Typeflag != tar.TypeDir {
		namespaces = namespaces[:1]
	}
	for i := range rng.IntN(5) {
		name := fmt.Sprintf("%s.%s%d", namespaces[rng.IntN(len(namespaces))], strings.Repeat("é", rng.IntN(4)), i)
		f = f.WithXattr(name, string(Bytes(rng, 1+rng.IntN([]int{10, 80, 900}[rng.IntN(3)]))))
	}
	switch {
	case rng.IntN(2) == 0:
	case f.Typeflag == tar.TypeReg:
		f = f.WithXattr("security.capability", Capability).WithXattr("system.posix_acl_access", ACL(f.Mode, rng.Uint32()/2))
	case f.Typeflag == tar.TypeDir:
		f = f.WithXattr("system.posix_acl_default", ACL(0o750, rng.Uint32()/2))
	}
	return f
}
