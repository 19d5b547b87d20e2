package qemu

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"aenv/runtime/internal/vmm"
)

// monitor speaks QMP, QEMU's control protocol. Its calls must not overlap.
type monitor struct {
	conn    *net.UnixConn
	lastID  int64
	replies chan message  // closed with the connection
	event   chan struct{} // signalled by any event
	ended   chan struct{} // closed with the connection
	// guestExit says that QEMU shuts down because its guest has asked.
	guestExit atomic.Bool
}

type request struct {
	Execute   string `json:"execute"`
	Arguments args   `json:"arguments,omitempty"`
	ID        int64  `json:"id"`
	file      *os.File
}

type args map[string]any

type message struct {
	ID     int64           `json:"id"`
	Event  string          `json:"event"`
	Data   json.RawMessage `json:"data"`
	Return json.RawMessage `json:"return"`
	Error  *struct {
		Desc string `json:"desc"`
	} `json:"error"`
}

// newMonitor reads from conn until it breaks or exited is closed.
func newMonitor(conn *net.UnixConn, exited <-chan struct{}) *monitor {
	m := &monitor{
		conn: conn,
		// No reply to an earlier client passes for one of ours.
		lastID:  time.Now().UnixMicro(),
		replies: make(chan message),
		event:   make(chan struct{}, 1),
		ended:   make(chan struct{}),
	}
	// Nothing waits for the handshake. If it fails, so does the first call.
	_, _ = conn.Write([]byte(`{"execute":"qmp_capabilities"}`))
	go m.read(exited)
	return m
}

func (m *monitor) read(exited <-chan struct{}) {
	defer close(m.ended)
	defer close(m.replies)
	defer m.conn.Close()
	input := &io.LimitedReader{R: m.conn}
	for decoder := json.NewDecoder(input); ; {
		var msg message
		input.N = vmm.MaxReply
		if decoder.Decode(&msg) != nil {
			return
		}
		if msg.Event != "" {
			m.noteShutdown(msg)
			select {
			case m.event <- struct{}{}:
			default:
			}
		} else if msg.ID != 0 {
			select {
			case m.replies <- msg:
			case <-exited:
				return
			}
		}
	}
}

// call runs a command and decodes its answer into result, unless that is nil.
// QEMU finishes a command whose caller has given up before it starts the next.
func (m *monitor) call(ctx context.Context, req request, result any) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	m.lastID++
	req.ID = m.lastID
	data, err := json.Marshal(req)
	if err != nil {
		return err
	}
	var rights []byte
	if req.file != nil {
		rights = unix.UnixRights(int(req.file.Fd()))
	}
	if _, _, err := m.conn.WriteMsgUnix(data, rights, nil); err != nil {
		return fmt.Errorf("%w: %w", vmm.ErrDisconnected, err)
	}
	for {
		select {
		case reply, ok := <-m.replies:
			switch {
			case !ok:
				return vmm.ErrDisconnected
			case reply.ID != req.ID:
				continue
			case reply.Error != nil:
				return fmt.Errorf("refused: %s", reply.Error.Desc)
			case result == nil:
				return nil
			}
			return json.Unmarshal(reply.Return, result)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
