package process

import (
	"slices"

	pb "aenv/runtime/guest/internal/api/processpb"
)

const (
	// A command keeps at least maxKept bytes of its latest output, unless those are
	// more than maxPieces. Writes to one source are joined up to joinSize.
	maxKept, maxPieces, joinSize = 1 << 20, 1 << 14, 4 << 10
	// pieceCost is what a piece takes of memory beside its bytes.
	pieceCost = 64
)

// source is where a command has written.
type source byte

const (
	fromStdout source = iota
	fromStderr
	fromTerminal
)

// piece is a run of output. Its bytes never change.
type piece struct {
	from source
	data []byte
}

func (p piece) event() *pb.Event {
	out := &pb.Output{From: &pb.Output_Stdout{Stdout: p.data}}
	switch p.from {
	case fromStderr:
		out.From = &pb.Output_Stderr{Stderr: p.data}
	case fromTerminal:
		out.From = &pb.Output_Pty{Pty: p.data}
	}
	return &pb.Event{Kind: &pb.Event_Data{Data: out}}
}

// kept is the end of a command's output. Offsets count all its sources together.
type kept struct {
	pieces []piece
	start  int64 // the offset of the first piece
	size   int
}

func (k *kept) cost() int { return k.size + pieceCost*len(k.pieces) }

func (k *kept) add(p piece) {
	k.size += len(p.data)
	if last := len(k.pieces) - 1; last >= 0 && k.pieces[last].from == p.from && len(k.pieces[last].data)+len(p.data) <= joinSize {
		k.pieces[last].data = append(k.pieces[last].data, p.data...)
	} else {
		k.pieces = append(k.pieces, piece{p.from, slices.Clip(p.data)})
	}
	for k.size-len(k.pieces[0].data) >= maxKept || len(k.pieces) > maxPieces {
		size := len(k.pieces[0].data)
		k.start, k.size = k.start+int64(size), k.size-size
		k.pieces[0], k.pieces = piece{}, k.pieces[1:]
	}
}

// since returns what is kept from an offset on, and the offset at which that begins.
func (k *kept) since(offset int64) (pieces []piece, start int64) {
	start = k.start
	for _, p := range k.pieces {
		skip := min(max(offset-start, 0), int64(len(p.data)))
		if start += skip; skip < int64(len(p.data)) {
			pieces = append(pieces, piece{p.from, p.data[skip:]})
		}
	}
	return pieces, start
}
