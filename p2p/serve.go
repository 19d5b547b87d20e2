package p2p

import (
	"bufio"
	"context"
	"time"

	"aenv/p2p/internal/iroh"
)

const (
	// maxServed is how many requests a node works on at once.
	maxServed = 128
	// A connection is closed after maxIdle without a request.
	maxIdle = time.Minute
)

// Serve answers peers from a source until Close. It returns at once.
func (n *Node) Serve(source Source) {
	turns := make(chan struct{}, maxServed)
	n.serving.Go(func() {
		for {
			conn, err := n.endpoint.Accept()
			if err != nil {
				return
			}
			if n.known.Load().peers[conn.Key] == nil {
				conn.Close()
			} else {
				n.serving.Go(func() { n.serveConn(conn, source, turns) })
			}
		}
	})
}

// serveConn ends when its peer is no longer known.
func (n *Node) serveConn(conn *iroh.Conn, source Source, turns chan struct{}) {
	defer conn.Close()
	for {
		stream, err := conn.Accept(time.Now().Add(maxIdle))
		if err != nil {
			return
		} else if n.known.Load().peers[conn.Key] == nil {
			stream.Close()
			return
		}
		turns <- struct{}{}
		n.serving.Go(func() {
			defer func() { <-turns }()
			defer stream.Close()
			stream.Deadline = time.Now().Add(n.patience)
			n.answer(stream, source)
		})
	}
}

// answer leaves it to the peer to notice a failure.
func (n *Node) answer(stream *iroh.Stream, source Source) {
	chunks, err := readRequest(bufio.NewReader(stream))
	if err != nil {
		return
	}
	ctx, cancel := context.WithDeadline(n.ctx, stream.Deadline)
	defer cancel()
	stored, err := source.ReadStored(ctx, chunks)
	if err != nil {
		stored = make([][]byte, len(chunks))
	}
	w := bufio.NewWriterSize(stream, bufferBytes)
	for _, data := range stored {
		if writeChunk(w, data) != nil {
			return
		}
	}
	_ = w.Flush()
}
