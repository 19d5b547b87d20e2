package tree

import (
	"archive/tar"
	"bytes"
	"context"
	"iter"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/repo"
)

func readTar(data []byte, ending Ending) ([]Entry, error) {
	return ReadTar(context.Background(), bytes.NewReader(data), ending, memory{}, &Budget{})
}

func TestEveryTruncationIsNoticed(t *testing.T) {
	whole := it.Tar(t, it.Reg("a", "data"), it.Dir(strings.Repeat("long", 50)), it.Reg("b", strings.Repeat("x", 1024)))
	entries, err := ReadTar(t.Context(), iotest.DataErrReader(bytes.NewReader(whole)), Marked, memory{}, &Budget{})
	require.NoError(t, err)
	require.Len(t, entries, 3)
	for n := range len(whole) {
		_, err := readTar(whole[:n], Marked)
		require.ErrorContains(t, err, "truncated", "%d of %d bytes", n, len(whole))
	}
	entries, err = readTar(whole[:len(whole)-1024], Verified)
	require.NoError(t, err, "a layer may lack the marker")
	require.Len(t, entries, 3)
}

func TestDamage(t *testing.T) {
	whole := it.Tar(t, it.Reg("a", "1"), it.Reg("b", "2"), it.Reg("c", "3"))
	flipped, zeroed := bytes.Clone(whole), bytes.Clone(whole)
	flipped[1024] ^= 1
	clear(zeroed[1024:2048])
	_, err := readTar(flipped, Marked)
	require.ErrorContains(t, err, `after entry "/a": damaged`)
	_, err = readTar(zeroed, Marked)
	require.ErrorContains(t, err, `after entry "/a": the tar is damaged`)
	_, err = readTar(append(whole, make([]byte, MaxPadding+1<<20)...), Verified)
	require.ErrorContains(t, err, "padding exceeds the limit of 64 MiB")
}

func TestHugeSizeIsRefusedUnread(t *testing.T) {
	var buf bytes.Buffer
	require.NoError(t, tar.NewWriter(&buf).WriteHeader(&tar.Header{Name: "bomb", Size: 1 << 62}))
	_, err := readTar(buf.Bytes(), Marked)
	require.ErrorIs(t, err, errTooLarge)
}

func listing(entries []Entry) (data []byte) {
	for chunk := range Listing(entries) {
		data = append(data, chunk...)
	}
	return data
}

func sequence(extents []repo.Extent) iter.Seq2[repo.Extent, error] {
	return func(yield func(repo.Extent, error) bool) {
		for _, e := range extents {
			if !yield(e, nil) {
				return
			}
		}
	}
}

func requireRoundTrip(t *testing.T, entries []Entry) {
	extents, _ := Contents(entries)
	again, err := ReadListing(bytes.NewReader(listing(entries)), sequence(extents), &Budget{})
	require.NoError(t, err)
	require.Equal(t, entries, again)
}

func TestListing(t *testing.T) {
	files := it.Random(rand.New(rand.NewPCG(1, 0)), 1000)
	files = append(files, it.Reg("x", "").WithXattr("user.a", strings.Repeat("x", MaxXattrBytes-6)))
	entries, err := readTar(it.Tar(t, files...), Marked)
	require.NoError(t, err)
	requireRoundTrip(t, entries)

	known := map[string]bool{}
	for chunk := range Listing(entries) {
		require.LessOrEqual(t, len(chunk), repo.MaxChunk)
		known[string(chunk)] = true
	}
	fresh := 0
	for chunk := range Listing(slices.Delete(slices.Clone(entries), 100, 101)) {
		if !known[string(chunk)] {
			fresh++
		}
	}
	require.Greater(t, len(known), 15)
	require.Contains(t, []int{1, 2}, fresh, "chunks that one entry changes")

	extents, size := Contents(entries)
	_, err = ReadListing(bytes.NewReader(listing(entries)), sequence(append(extents, repo.Extent{Offset: size})), &Budget{})
	require.ErrorIs(t, err, errListing)
}

// Remembered layers are read by later versions, so these bytes may change only
// with the converter's version.
func TestListingFormat(t *testing.T) {
	e := Entry{"a/b", &Inode{Type: Regular, Perm: 0o644, UID: 1, GID: 2, Sec: 3, Nsec: 4, Size: 5, Xattrs: []Xattr{{"user.k", "v"}}}}
	require.Equal(t, "\x03a/b\xa4\x83\x02\x01\x02\x03\x04\x05\x00\x00\x00\x01\x06user.k\x01v", string(listing([]Entry{e})))
}

func FuzzReadTar(f *testing.F) {
	f.Add(it.Tar(f, parse("d/ d/a=1 s->d s/b=>d/a d/.wh.x")...))
	f.Add(it.Tar(f, it.Reg("a", "1").WithXattr(AccessACL, it.ACL(0o644, 1))))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, err := ReadTar(t.Context(), bytes.NewReader(data), Verified, memory{}, &Budget{bytes: MaxBytes - 1<<20})
		if err != nil {
			return
		}
		requireRoundTrip(t, entries)
		if tree := New(); tree.Apply(entries) == nil {
			for _, word := range (memory{}).words("/", tree.Root) {
				name, _, _ := strings.Cut(word, "->")
				require.False(t, strings.Contains(name, "/../") || strings.Contains(name, "/./"), name)
			}
		}
	})
}

func FuzzReadListing(f *testing.F) {
	entries, err := readTar(it.Tar(f, append(parse("d/ d/a=1 s->d b=>d/a"), it.Reg("x", "").WithXattr("user.a", "b"))...), Marked)
	require.NoError(f, err)
	f.Add(listing(entries), int64(0), uint16(1))
	f.Fuzz(func(t *testing.T, data []byte, offset int64, size uint16) {
		extent := repo.Extent{Offset: offset, Length: int64(size), Chunk: &repo.Chunk{Size: uint32(size)}}
		entries, err := ReadListing(bytes.NewReader(data), sequence([]repo.Extent{extent}), &Budget{})
		if err == nil {
			requireRoundTrip(t, entries)
			_ = New().Apply(entries) // may refuse, but not panic
		}
	})
}

func FuzzACL(f *testing.F) {
	f.Add(it.ACL(0o644, 1))
	f.Add("user::rw-,user:ann:r--:7,group::r-x,mask::r--,other::---")
	f.Fuzz(func(t *testing.T, value string) {
		if converted, ok := parseTextACL(value); ok {
			value = converted
		}
		if acl, err := ParseACL(value); err == nil && len(acl) > 0 {
			require.EqualValues(t, ACLOwner, acl[0].Tag)
			require.EqualValues(t, ACLOther, acl[len(acl)-1].Tag)
		}
	})
}
