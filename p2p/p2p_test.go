package p2p

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

// shelf serves raw chunks, after passing them through a fault if it has one.
type shelf struct {
	data  map[repo.Digest][]byte
	fault func(ctx context.Context, data []byte) ([]byte, error)
	asked atomic.Int64
}

func (s *shelf) ReadStored(ctx context.Context, chunks []repo.Chunk) (out [][]byte, err error) {
	s.asked.Add(1)
	for _, c := range chunks {
		data := s.data[c.Digest]
		if s.fault != nil {
			if data, err = s.fault(ctx, bytes.Clone(data)); err != nil {
				return nil, err
			}
		}
		out = append(out, data)
	}
	return out, nil
}

var pack = repo.PackID{1}

func fill(count, size int) (*shelf, []repo.Chunk) {
	s, chunks, random := &shelf{data: map[repo.Digest][]byte{}}, make([]repo.Chunk, count), rand.NewChaCha8([32]byte{})
	for i := range chunks {
		data := make([]byte, size)
		_, _ = random.Read(data)
		chunks[i] = repo.Chunk{Digest: repo.Sum(data), Size: uint32(size), Stored: uint32(size), Pack: pack}
		s.data[chunks[i].Digest] = data
	}
	return s, chunks
}

func open(t *testing.T, patience time.Duration) *Node {
	t.Helper()
	n, err := Open(Config{Listen: "127.0.0.1:0", Patience: patience})
	if errors.Is(err, ErrUnavailable) {
		t.Skip("SKIPPED: this build has no iroh; `make test` has")
	}
	require.NoError(t, err)
	t.Cleanup(func() { n.Close() })
	return n
}

func (n *Node) asPeer() Peer {
	return Peer{Key: n.Key(), Address: fmt.Sprint("127.0.0.1:", n.Port()), Packs: n.Packs()}
}

// pair returns a node, and one that advertises the pack to it.
func pair(t *testing.T, patience time.Duration, source Source) (reader, home *Node) {
	reader, home = open(t, patience), open(t, time.Minute)
	home.Serve(source)
	home.Advertise(pack)
	for _, n := range []*Node{reader, home} {
		n.SetPeers([]Peer{reader.asPeer(), home.asPeer()})
	}
	require.True(t, reader.Remote(pack))
	require.False(t, home.Remote(pack))
	return reader, home
}

// fetched counts the chunks that arrive, each of which must be right.
func fetched(t *testing.T, n *Node, chunks []repo.Chunk) int {
	var mu sync.Mutex
	got := map[int]repo.Digest{}
	n.Fetch(t.Context(), chunks, func(i int, _, plain []byte) {
		mu.Lock()
		defer mu.Unlock()
		got[i] = repo.Sum(plain)
	})
	for i, sum := range got {
		require.Equal(t, chunks[i].Digest, sum)
	}
	return len(got)
}

func TestLargeFetchesAreSplit(t *testing.T) {
	for size, count := range map[int]int{repo.MaxChunk: maxPlain/repo.MaxChunk + 1, 16: maxChunks + 1} {
		s, chunks := fill(count, size)
		reader, _ := pair(t, time.Minute, s)
		require.Equal(t, count, fetched(t, reader, chunks))
		require.EqualValues(t, 2, s.asked.Load())
	}
}

func TestAFaultyPeerIsAvoided(t *testing.T) {
	//nolint:unparam // The faults share one signature.
	for name, fault := range map[string]func(context.Context, []byte) ([]byte, error){
		"wrong":  func(_ context.Context, data []byte) ([]byte, error) { data[9]++; return data, nil },
		"short":  func(_ context.Context, data []byte) ([]byte, error) { return data[1:], nil },
		"long":   func(_ context.Context, data []byte) ([]byte, error) { return append(data, 0), nil },
		"silent": func(ctx context.Context, _ []byte) ([]byte, error) { <-ctx.Done(); return nil, ctx.Err() },
		"tardy": func(context.Context, []byte) ([]byte, error) {
			time.Sleep(1500 * time.Millisecond)
			return nil, repo.ErrNotFound
		},
		"dead": nil,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, chunks := fill(4, 4096)
			s.fault = fault
			reader, home := pair(t, 2*time.Second, s)
			if fault == nil {
				home.Close()
			}
			require.Zero(t, fetched(t, reader, chunks))
			require.False(t, reader.Remote(pack))
			reader.SetPeers([]Peer{home.asPeer()})
			require.Zero(t, fetched(t, reader, chunks))
			require.LessOrEqual(t, s.asked.Load(), int64(1), "a new list forgives nothing")
		})
	}
}

func TestAPeerWithoutTheChunksIsNotAtFault(t *testing.T) {
	s, chunks := fill(4, 4096)
	delete(s.data, chunks[2].Digest)
	reader, _ := pair(t, time.Minute, s)
	require.Equal(t, 3, fetched(t, reader, chunks))
	require.True(t, reader.Remote(pack))
}

func TestOnlyListedNodesAreServed(t *testing.T) {
	s, chunks := fill(1, 4096)
	reader, home := pair(t, time.Minute, s)
	stranger := open(t, time.Minute)
	stranger.SetPeers([]Peer{home.asPeer()})
	require.Zero(t, fetched(t, stranger, chunks))
	require.Equal(t, 1, fetched(t, reader, chunks))
	home.SetPeers(nil)
	require.Zero(t, fetched(t, reader, chunks), "on a connection that was open")
	require.EqualValues(t, 1, s.asked.Load())
}

func TestAllAgreeOnOneHome(t *testing.T) {
	nodes, homes := []*Node{open(t, 0), open(t, 0), open(t, 0)}, map[*Node]int{}
	for _, n := range nodes {
		n.SetPeers([]Peer{nodes[0].asPeer(), nodes[1].asPeer(), nodes[2].asPeer(), {Key: "nonsense"}})
	}
	for i := range 256 {
		local := 0
		for _, n := range nodes {
			if !n.Remote(repo.PackID{byte(i)}) {
				local++
				homes[n]++
			}
		}
		require.Equal(t, 1, local)
	}
	require.Len(t, homes, 3)
}

func FuzzRequest(f *testing.F) {
	_, chunks := fill(3, 100)
	f.Add(encodeRequest(chunks))
	f.Add(binary.LittleEndian.AppendUint32(nil, 1<<31))
	f.Add(encodeRequest([]repo.Chunk{{Size: 1 << 31}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if chunks, err := readRequest(bytes.NewReader(data)); err == nil {
			require.True(t, bytes.HasPrefix(data, encodeRequest(chunks)))
			for _, c := range chunks {
				require.LessOrEqual(t, c.Size, uint32(repo.MaxChunk))
			}
		}
	})
}
