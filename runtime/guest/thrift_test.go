package guest_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
)

func TestTheHostsQuestionsAboutMemoryAndDisks(t *testing.T) {
	s := start(t)
	address, err := s.client.KernelInfo(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 0x1234000, address)

	free, err := s.client.FreeSpace(t.Context(), 3, []guest.Range{{Offset: 1, Length: 9}, {Offset: 1 << 40, Length: 9}})
	require.NoError(t, err)
	require.Equal(t, []guest.Range{{Offset: 1, Length: 3}, {Offset: 1 << 40, Length: 3}}, free)

	files := slices.Repeat([]guest.CachedFile{
		{Path: "/wanted", Ranges: []guest.Range{{Length: 1}, {Offset: 5, Length: 2}}}, {Path: "/dir"}, {Path: "/other", Ranges: []guest.Range{{Length: 100}}},
	}, 1000)
	grown, err := s.client.Preload(t.Context(), files, 7)
	require.NoError(t, err)
	require.EqualValues(t, 3000, grown)
}
