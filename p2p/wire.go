package p2p

import (
	"encoding/binary"
	"fmt"
	"io"

	"aenv/repo"
)

// A stream carries one request and its answer. Numbers are little-endian.
//
//	request: u32 count, and for each chunk: digest, u32 size, pack ID, u32 offset, u32 stored size
//	answer:  for each chunk: u32 length and a stored form of it, or a length of 0 for none
const (
	maxChunks = 1024
	maxPlain  = 8 << 20
)

// wireChunk stops compiling when a repo.Chunk changes.
type wireChunk struct {
	Digest repo.Digest
	Size   uint32
	Pack   repo.PackID
	Offset uint32
	Stored uint32
}

func encodeRequest(chunks []repo.Chunk) []byte {
	data := binary.LittleEndian.AppendUint32(nil, uint32(len(chunks)))
	for _, c := range chunks {
		data, _ = binary.Append(data, binary.LittleEndian, wireChunk(c)) // its size is fixed
	}
	return data
}

func readLength(r io.Reader, limit uint32) (n uint32, err error) {
	if err = binary.Read(r, binary.LittleEndian, &n); err == nil && n > limit {
		return 0, fmt.Errorf("%w: a length of %d, above %d", errLied, n, limit)
	}
	return n, err
}

func readRequest(r io.Reader) ([]repo.Chunk, error) {
	count, err := readLength(r, maxChunks)
	if err != nil {
		return nil, err
	}
	wire := make([]wireChunk, count)
	if err := binary.Read(r, binary.LittleEndian, wire); err != nil {
		return nil, err
	}
	chunks, plain := make([]repo.Chunk, count), uint32(0)
	for i, c := range wire {
		if plain += c.Size; c.Size > repo.MaxChunk || c.Stored > c.Size || plain > maxPlain {
			return nil, fmt.Errorf("a request for more than %d bytes, or than a chunk holds", maxPlain)
		}
		chunks[i] = repo.Chunk(c)
	}
	return chunks, nil
}

func writeChunk(w io.Writer, stored []byte) error {
	if err := binary.Write(w, binary.LittleEndian, uint32(len(stored))); err != nil {
		return err
	}
	_, err := w.Write(stored)
	return err
}

// readChunk returns verified bytes, or none if the peer has none.
func readChunk(r io.Reader, c repo.Chunk) (stored, plain []byte, err error) {
	if c.Stored, err = readLength(r, c.Size); err != nil || c.Stored == 0 {
		return nil, nil, err
	}
	stored = make([]byte, c.Stored)
	if _, err := io.ReadFull(r, stored); err != nil {
		return nil, nil, err
	}
	if plain, err = repo.DecodeChunk(c, stored); err != nil {
		return nil, nil, fmt.Errorf("%w: %w", errLied, err)
	}
	return stored, plain, nil
}
