package workset

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func ranges(bounds ...int64) (out []repo.Range) {
	for i := 0; i < len(bounds); i += 2 {
		out = append(out, repo.Range{Offset: bounds[i], Length: bounds[i+1] - bounds[i]})
	}
	return out
}

// golden is stored data, which every later release must read.
const golden = "AENVWSET\x01" +
	"\x02\x06memory\x02\x00\x03\x7d\x01\x06rootfs\x01\x80\x02\x01" +
	"\x01\x06memory\x01\x03\x01"

func TestRecordingHasItsStoredForm(t *testing.T) {
	var r Recorder
	r.Read("rootfs", 1<<20+512, 512)
	r.Read("memory", 128*page, page)
	r.Read("memory", 2*page-1, 2)
	r.Read("memory", 0, page)
	r.Mark()
	r.Read("memory", 2*page, 2*page)
	want := Set{
		First: Stage{"memory": ranges(0, 3*page, 128*page, 129*page), "rootfs": ranges(1<<20, 1<<20+page)},
		Later: Stage{"memory": ranges(3*page, 4*page)},
	}
	require.Equal(t, want, r.Set())
	require.Equal(t, golden, string(want.Encode()))
	got, err := Decode([]byte(golden))
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestFullRecordingIsWithinTheLimits(t *testing.T) {
	var r Recorder
	for n := range int64(maxPages + 100) {
		r.Read("memory", n<<27, 1)
	}
	data := r.Set().Encode()
	require.LessOrEqual(t, len(data), MaxEncoded)
	got, err := Decode(data)
	require.NoError(t, err)
	require.Len(t, got.First["memory"], maxPages)
}

func TestDecodeNamesTheFault(t *testing.T) {
	oneRange := func(gap, length uint64) string {
		return string(binary.AppendUvarint(binary.AppendUvarint([]byte("AENVWSET\x01\x01\x01m\x01"), gap), length)) + "\x00"
	}
	for data, want := range map[string]string{
		"":                                   "no working set",
		"AENVWSET\x02\x00\x00":               "version is 2",
		"AENVWSET\x01\x41":                   "volume count is 65",
		"AENVWSET\x01\x01\x01m\xff\x7f":      "range count is 16383",
		golden + "x":                         "1 bytes follow",
		oneRange(0, 0):                       "length is 0",
		oneRange(0, maxPages+1):              "length is 65537",
		oneRange(1<<63, 1):                   "gap is",
		oneRange(repo.MaxVolume/page-1, 100): "length is 100",
	} {
		_, err := Decode([]byte(data))
		require.ErrorContains(t, err, want)
	}
	for n := range len(golden) {
		_, err := Decode([]byte(golden[:n]))
		require.Error(t, err, n)
	}
}

func TestWiden(t *testing.T) {
	in := ranges(1, 2, 8, 11, 45, 46, 95, 120, 300, 301)
	require.Equal(t, ranges(0, 20, 40, 50, 90, 105), Widen(in, 10, 0, 105))
	require.Equal(t, ranges(0, 50, 90, 105), Widen(in, 10, 20, 105))
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(golden))
	f.Fuzz(func(t *testing.T, data []byte) {
		set, err := Decode(data)
		if err != nil {
			return
		}
		var total int64
		for _, stage := range []Stage{set.First, set.Later} {
			for _, ranges := range stage {
				var end int64
				for _, r := range ranges {
					require.True(t, r.Offset >= end && r.Length > 0 && r.End() <= repo.MaxVolume)
					end, total = r.End(), total+r.Length
				}
			}
		}
		require.LessOrEqual(t, total, int64(maxPages*page))
		again, err := Decode(set.Encode())
		require.NoError(t, err)
		require.Equal(t, set, again)
	})
}
