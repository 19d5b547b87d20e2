package control

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// golden is what the daemons in existing snapshots expect.
const golden = "\x00\x00\x00\x2f\x01" +
	"\x01\x00\x00\x00\x08\x00\x00\x00\x00\x3b\x9a\xca\x02" +
	"\x02\x00\x00\x00\x01E" + "\x03\x00\x00\x00\x01T" + "\x04\x00\x00\x00\x04K=V=" + "\x05\x00\x00\x00\x01U" + "\x06\x00\x00\x00\x01W"

func TestWireFormat(t *testing.T) {
	req := &Request{Op: OpInit, Time: time.Unix(1, 2), Entropy: []byte("E"), Token: "T", Env: map[string]string{"K": "V="}, User: "U", WorkDir: "W"}
	var b bytes.Buffer
	require.NoError(t, WriteRequest(&b, req))
	require.Equal(t, golden, b.String())

	withUnknownTag := "\x00\x00\x00\x35" + golden[4:] + "\x63\x00\x00\x00\x01?"
	got, err := ReadRequest(strings.NewReader(withUnknownTag))
	require.NoError(t, err)
	require.Equal(t, req, got)
}

func TestMalformedRequests(t *testing.T) {
	for _, request := range []string{golden[:20], "\x00\x00\x00\x00", "\x00\x00\x00\x02\x01\x03", "\x00\x00\x00\x06\x01\x03\xff\xff\xff\xff", "\xff\xff\xff\xff"} {
		_, err := ReadRequest(strings.NewReader(request))
		require.Error(t, err, "%q", request)
	}
}
