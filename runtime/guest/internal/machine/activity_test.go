package machine

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyConnectionsToTheOutsideCount(t *testing.T) {
	const own = `  sl  local_address rem_address   st
   0: 00000000:C33F 00000000:0000 0A
   1: 0100007F:1F40 0100007F:9C40 01
   2: 1500FEA9:C33E 1600FEA9:9C40 01
   3: 1500FEA9:9C41 0201000A:0050 06
   4: 0000000000000000FFFF00001500FEA9:C33F 0000000000000000FFFF00001600FEA9:9C40 01
   5: 00000000000000000000000001000000:1F40 00000000000000000000000001000000:9C40 01
`
	containers := netip.MustParsePrefix("172.17.0.0/16").Contains
	require.False(t, outsidePeer(own+"6: 1500FEA9:9C42 020011AC:0050 01", containers).IsValid())
	require.Equal(t, "10.0.1.2", outsidePeer(own+"6: 1500FEA9:9C42 0201000A:0050 01", containers).String())
	require.Equal(t, "10.0.1.3", outsidePeer(own+"6: 0:0 0000000000000000FFFF00000301000A:0050 02", containers).String())
}
