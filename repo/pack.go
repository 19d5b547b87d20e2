package repo

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"

	"aenv/repo/store"
)

// A pack describes itself, so that it can be checked and reused without any
// layer. Integers are little-endian.
//
//	"AENVPACK"
//	the stored chunks, back to back
//	per chunk: digest (32) | plain size (4) | stored size (4)
//	chunk count (4) | CRC-32C of the table (4) | CRC-32C of all before (4)
const (
	packMagic   = "AENVPACK"
	packEntry   = 40
	packTrailer = 12
	packTarget  = 16 << 20
	maxPack     = 64 << 20
)

// PackID is random and never reused, so a deleted pack cannot come back with
// other contents. Its second half is the same for all packs of one Writer, which
// lets one pin cover them.
type PackID [16]byte

type writerID [8]byte

func newWriterID() (id writerID) {
	rand.Read(id[:])
	return id
}

func parseWriterID(text string) (writerID, bool) {
	id, ok := parsePackID(text + text)
	return id.writer(), ok
}

func (w writerID) String() string { return hex.EncodeToString(w[:]) }

func (w writerID) newPack() (id PackID) {
	rand.Read(id[:8])
	copy(id[8:], w[:])
	return id
}

func (id PackID) writer() writerID { return writerID(id[8:]) }

func parsePackID(text string) (PackID, bool) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(PackID{}) {
		return PackID{}, false
	}
	return PackID(raw), true
}

func (id PackID) String() string { return hex.EncodeToString(id[:]) }

func (id PackID) key() string { return shardedKey("packs", id.String()) }

// packBuilder assembles one pack in memory.
type packBuilder struct {
	id          PackID
	data, table []byte
}

func newPackBuilder(id PackID, buffer []byte) *packBuilder {
	return &packBuilder{id: id, data: append(buffer[:0], packMagic...)}
}

// add appends a stored chunk and records in c where it lies.
func (b *packBuilder) add(c *Chunk, stored []byte) {
	c.Pack, c.Offset, c.Stored = b.id, uint32(len(b.data)), uint32(len(stored))
	b.data = append(b.data, stored...)
	b.table = le.AppendUint32(le.AppendUint32(append(b.table, c.Digest[:]...), c.Size), c.Stored)
}

func (b *packBuilder) size() int { return len(b.data) + len(b.table) + packTrailer }

func (b *packBuilder) finish() []byte {
	out := append(b.data, b.table...)
	out = le.AppendUint32(out, uint32(len(b.table)/packEntry))
	out = le.AppendUint32(out, checksum(b.table))
	return le.AppendUint32(out, checksum(out))
}

// packTailSize returns how many bytes table and trailer take, given a pack's end.
func packTailSize(end []byte) (int64, error) {
	if len(end) < packTrailer {
		return 0, errors.New("it is cut short")
	}
	size := int64(le.Uint32(end[len(end)-packTrailer:]))*packEntry + packTrailer
	if size > maxPack {
		return 0, errors.New("its trailer is damaged or cut off")
	}
	return size, nil
}

// decodePackTable lists a pack's chunks in order, given at least its tail.
func decodePackTable(id PackID, end []byte) ([]Chunk, error) {
	size, err := packTailSize(end)
	if err != nil {
		return nil, err
	}
	if size > int64(len(end)) {
		return nil, errors.New("its table is cut short")
	}
	table := end[int64(len(end))-size : len(end)-packTrailer]
	if checksum(table) != le.Uint32(end[len(end)-8:]) {
		return nil, errors.New("its table does not match its checksum")
	}
	chunks := make([]Chunk, len(table)/packEntry)
	offset := uint32(len(packMagic))
	for i := range chunks {
		entry := table[i*packEntry:]
		c := Chunk{Digest: Digest(entry), Size: le.Uint32(entry[32:]), Pack: id, Offset: offset, Stored: le.Uint32(entry[36:])}
		if c.Stored == 0 || c.Stored > c.Size || c.Size > MaxChunk || offset > maxPack {
			return nil, fmt.Errorf("entry %d of its table is impossible", i)
		}
		chunks[i], offset = c, offset+c.Stored
	}
	return chunks, nil
}

// checkPackBytes verifies every byte of a whole pack, and returns its table.
func checkPackBytes(id PackID, data []byte) ([]Chunk, error) {
	table, err := decodePackTable(id, data)
	if err != nil {
		return nil, err
	}
	for _, c := range table {
		if int(c.Offset+c.Stored) > len(data) {
			return nil, errors.New("it is shorter than its table says")
		}
		if _, err := DecodeChunk(c, data[c.Offset:][:c.Stored]); err != nil {
			return nil, fmt.Errorf("at byte %d, %w", c.Offset, err)
		}
	}
	if n := len(data) - 4; checksum(data[:n]) != le.Uint32(data[n:]) {
		return nil, errors.New("it does not match its checksum")
	}
	return table, nil
}

// readPack reads a range of a pack that something refers to.
func (r *Repo) readPack(ctx context.Context, id PackID, offset, length int64) ([]byte, error) {
	data, err := r.store.Get(ctx, id.key(), offset, length)
	if errors.Is(err, store.ErrNotFound) {
		return nil, r.damaged(id.key(), errMissing)
	}
	return data, err
}

// packTable fetches the list of a pack's chunks.
func (r *Repo) packTable(ctx context.Context, id PackID) ([]Chunk, error) {
	const guess = 64 << 10
	end, err := r.readPack(ctx, id, -guess, guess)
	if err != nil {
		return nil, err
	}
	if size, err := packTailSize(end); err == nil && size > guess {
		if end, err = r.readPack(ctx, id, -size, size); err != nil {
			return nil, err
		}
	}
	chunks, err := decodePackTable(id, end)
	if err != nil {
		return nil, r.damaged(id.key(), err)
	}
	return chunks, nil
}
