package extfs

import (
	"context"
	"encoding/binary"
	"fmt"
)

const journalMagic = "\xc0\x3b\x39\x98"

// maxRecords bounds the blocks that a journal may log or revoke.
const maxRecords = 1 << 20

// The types of journal block.
const (
	descriptorBlock = 1
	commitBlock     = 2
	revokeBlock     = 5
)

// The journal's incompatible features. The others are revocation and asynchronous commits.
const (
	wideTags      = 0x2
	checksumsV2   = 0x8
	checksumsV3   = 0x10
	knownJournals = wideTags | checksumsV2 | checksumsV3 | 0x1 | 0x4
)

// The flags of a tag.
const (
	tagEscaped  = 0x1
	tagSameUUID = 0x2
	tagLast     = 0x8
)

var be = binary.BigEndian

// logged is where the journal has a block. An escaped one began with the journal's magic.
type logged struct {
	block   int64
	escaped bool
}

// record logs a block, or with a zero logged revokes it.
type record struct {
	target int64
	logged
}

// journalReader goes round the journal once at most.
type journalReader struct {
	*FS
	content     *Content
	features    uint32
	first, size int64 // in blocks
	at, left    int64
}

// replay returns the blocks of all committed transactions. It checks no checksum:
// whoever can write a block can write that too.
func (f *FS) replay(ctx context.Context) (map[int64]logged, error) {
	j, sequence, err := f.openJournal(ctx)
	if err != nil || j.at == 0 {
		return nil, err
	}
	blocks := map[int64]logged{}
	var written, revoked []record
	for records := 0; j.left > 0; {
		block, err := j.read(ctx)
		if err != nil {
			return nil, err
		}
		if string(block[:4]) != journalMagic || be.Uint32(block[8:]) != sequence {
			break
		}
		switch be.Uint32(block[4:]) {
		case descriptorBlock:
			written, err = j.appendTags(written, block)
		case revokeBlock:
			revoked, err = j.appendRevoked(revoked, block)
		case commitBlock:
			for _, r := range written {
				blocks[r.target] = r.logged
			}
			for _, r := range revoked {
				delete(blocks, r.target)
			}
			records += len(written) + len(revoked)
			written, revoked, sequence = written[:0], revoked[:0], sequence+1
		default:
			return blocks, nil
		}
		if err != nil {
			return nil, err
		} else if records+len(written)+len(revoked) > maxRecords {
			return nil, fmt.Errorf("%w: it has over %d records", ErrLimit, maxRecords)
		}
	}
	return blocks, nil
}

func (f *FS) openJournal(ctx context.Context) (j *journalReader, sequence uint32, err error) {
	inode, err := f.Inode(ctx, f.journalInode)
	if err != nil {
		return nil, 0, err
	}
	j = &journalReader{FS: f, size: 1}
	if j.content, err = f.Content(ctx, inode); err != nil {
		return nil, 0, err
	}
	s, err := j.read(ctx)
	if err != nil {
		return nil, 0, err
	}
	j.size, j.first, j.at, j.features = int64(be.Uint32(s[0x10:])), int64(be.Uint32(s[0x14:])), int64(be.Uint32(s[0x1c:])), be.Uint32(s[0x28:])
	switch j.left = j.size - j.first; {
	case string(s[:4]) != journalMagic || int64(be.Uint32(s[0xc:])) != f.blockSize || j.first == 0 || j.left <= 0 || j.at >= j.size:
		return nil, 0, damaged("its superblock is malformed")
	case j.at != 0 && j.features&^knownJournals != 0:
		return nil, 0, damaged("it needs the unknown features %#x", j.features&^knownJournals)
	}
	return j, be.Uint32(s[0x18:]), nil
}

// advance returns where the journal's next block lies on the disk.
func (j *journalReader) advance() (int64, error) {
	off := j.at * j.blockSize
	runs := j.content.From(off)
	if len(runs) == 0 || runs[0].Offset > off {
		return 0, damaged("it lacks its block %d", j.at)
	}
	if j.at, j.left = j.at+1, j.left-1; j.at == j.size {
		j.at = j.first
	}
	return (runs[0].Address + off - runs[0].Offset) / j.blockSize, nil
}

func (j *journalReader) read(ctx context.Context) ([]byte, error) {
	block, err := j.advance()
	if err != nil {
		return nil, err
	}
	return j.metadata(ctx, block)
}

func (j *journalReader) appendTags(records []record, block []byte) ([]record, error) {
	size := 8
	if j.features&(checksumsV2|checksumsV3) != 0 {
		block, size = block[:len(block)-4], 10
	}
	if j.features&checksumsV3 != 0 {
		size = 16
	} else if j.features&wideTags != 0 {
		size += 4
	}
	for at := 12; at+size <= len(block); at += size {
		r, flags := record{target: int64(be.Uint32(block[at:]))}, block[at+7]
		if j.features&wideTags != 0 {
			r.target |= int64(be.Uint32(block[at+8:])) << 32
		}
		var err error
		if r.block, err = j.advance(); err != nil {
			return nil, err
		}
		r.escaped = flags&tagEscaped != 0
		if records = append(records, r); flags&tagLast != 0 {
			break
		} else if flags&tagSameUUID == 0 {
			at += 16
		}
	}
	return records, nil
}

func (j *journalReader) appendRevoked(records []record, block []byte) ([]record, error) {
	end := int64(be.Uint32(block[12:]))
	if end > int64(len(block)) {
		return nil, damaged("a list of revoked blocks is too long")
	}
	for at := int64(16); at+4 <= end; at += 4 {
		target := int64(be.Uint32(block[at:]))
		if j.features&wideTags != 0 && at+8 <= end {
			at += 4
			target = target<<32 | int64(be.Uint32(block[at:]))
		}
		records = append(records, record{target: target})
	}
	return records, nil
}
