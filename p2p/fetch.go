package p2p

import (
	"bufio"
	"context"
	"errors"
	"sync"
	"time"

	"aenv/p2p/internal/iroh"
	"aenv/repo"
)

const bufferBytes = 256 << 10

// request is some of a Fetch's chunks, for one peer.
type request struct {
	peer      *peer
	chunks    []repo.Chunk
	positions []int
	plain     uint32
	fair      bool // it has most of the patience left
}

// Fetch calls got at most once for each chunk, with verified bytes that it may keep. The calls may
// run concurrently. It returns within the patience, and leaves the other chunks to the store.
func (n *Node) Fetch(ctx context.Context, chunks []repo.Chunk, got func(i int, stored, plain []byte)) {
	deadline := time.Now().Add(n.patience)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var asking sync.WaitGroup
	for _, r := range n.plan(chunks) {
		asking.Go(func() {
			select {
			case r.peer.turns <- struct{}{}:
				defer func() { <-r.peer.turns }()
			case <-ctx.Done():
				return
			}
			if r.peer.avoided(time.Now()) {
				return
			}
			// A peer is not at fault for a request that has spent its time in the queue.
			began, gave := time.Now(), false
			r.fair = time.Until(deadline) > n.patience/2
			err := n.ask(ctx, r, deadline, func(i int, stored, plain []byte) {
				gave = true
				got(i, stored, plain)
			})
			if err == nil && !gave && time.Since(began) > n.patience/2 {
				err = errors.New("it was slow to give nothing")
			}
			if n.ctx.Err() == nil && (r.fair || errors.Is(err, errLied)) {
				r.peer.judge(err)
			}
		})
	}
	asking.Wait()
}

func (n *Node) plan(chunks []repo.Chunk) (requests []*request) {
	homes, open := map[repo.PackID]*peer{}, map[*peer]*request{}
	for i, c := range chunks {
		home, known := homes[c.Pack]
		if !known {
			home = n.home(c.Pack)
			homes[c.Pack] = home
		}
		if home == nil {
			continue
		}
		r := open[home]
		if r == nil || len(r.chunks) == maxChunks || r.plain+c.Size > maxPlain {
			r = &request{peer: home}
			open[home], requests = r, append(requests, r)
		}
		r.chunks, r.positions, r.plain = append(r.chunks, c), append(r.positions, i), r.plain+c.Size
	}
	return requests
}

// ask dials again if a connection has ended while it was idle.
func (n *Node) ask(ctx context.Context, r *request, deadline time.Time, got func(int, []byte, []byte)) error {
	for {
		conn, fresh, err := r.peer.connect(ctx, n.endpoint, deadline)
		if err != nil {
			return err
		}
		answered, err := exchange(conn, r, deadline, got)
		if err == nil || !r.fair {
			return err
		}
		r.peer.hangUp(conn)
		if fresh || answered || errors.Is(err, errLied) || ctx.Err() != nil || r.peer.avoided(time.Now()) {
			return err
		}
	}
}

func exchange(conn *iroh.Conn, r *request, deadline time.Time, got func(int, []byte, []byte)) (answered bool, err error) {
	stream, err := conn.Open(deadline)
	if err != nil {
		return false, err
	}
	defer stream.Close()
	if _, err := stream.Write(encodeRequest(r.chunks)); err != nil {
		return false, err
	}
	answer := bufio.NewReaderSize(stream, min(int(r.plain)+4*len(r.chunks), bufferBytes))
	for i, c := range r.chunks {
		stored, plain, err := readChunk(answer, c)
		if err != nil {
			return i > 0, err
		} else if plain != nil {
			got(r.positions[i], stored, plain)
		}
	}
	return true, nil
}
