// Package control is the wire format of the control port. Every resume waits
// for it, so it needs neither HTTP nor reflection.
//
//	request = length(4) op(1) field*
//	field   = tag(1) length(4) value
//	reply   = length(4) refusal
//
// After its success, OpMetrics sends length(4) number(8)*, and OpDial turns the
// connection into one to the port.
//
// Numbers are big-endian, and an empty refusal means success. Old daemons live
// on in snapshots: they skip unknown tags, and no number is ever reused.
package control

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// The operations.
const (
	OpInit    = 1
	OpFlush   = 2
	OpMetrics = 3
	OpDial    = 4
	OpIdle    = 5 // refused, with the reason, unless the guest has nothing to do
)

// Host and guest also agree on these, on the daemon's own port.
const (
	// HeaderOffset says where in a command's output a Connect is to begin, and where it does.
	HeaderOffset = "Aenv-Output-Offset"
	// ServiceTag marks a command that does not keep a guest from being idle.
	ServiceTag = "aenv-service"
)

const (
	tagTime    = 1 // Unix nanoseconds, 8 bytes
	tagEntropy = 2
	tagToken   = 3
	tagEnv     = 4 // NAME=value, repeated
	tagUser    = 5
	tagWorkDir = 6
	tagDrive   = 7 // disk(1) read-only(1) path NUL sub-path, repeated
	tagPort    = 8 // 2 bytes
)

const (
	// EntropySize is the number of random bytes in an OpInit.
	EntropySize = 32

	maxRequest = 4 << 20
	maxReply   = 4 << 10
)

// ErrRefused marks a request that would fail again.
var ErrRefused = errors.New("refused")

// Request is one call. Port belongs to OpDial, and the other fields to OpInit.
type Request struct {
	Op      byte
	Time    time.Time
	Entropy []byte
	Token   string
	Env     map[string]string
	User    string
	WorkDir string
	Drives  []Drive
	Port    uint16
}

// Drive is a directory of a disk, and where to mount it.
type Drive struct {
	Disk          int
	Path, SubPath string
	ReadOnly      bool
}

// WriteRequest sends req in one write.
func WriteRequest(w io.Writer, req *Request) error {
	b := []byte{req.Op}
	field := func(tag byte, value string) {
		b = append(binary.BigEndian.AppendUint32(append(b, tag), uint32(len(value))), value...)
	}
	if req.Op == OpInit {
		field(tagTime, string(binary.BigEndian.AppendUint64(nil, uint64(req.Time.UnixNano()))))
		field(tagEntropy, string(req.Entropy))
		field(tagToken, req.Token)
		for name, value := range req.Env {
			field(tagEnv, name+"="+value)
		}
		field(tagUser, req.User)
		field(tagWorkDir, req.WorkDir)
		for _, d := range req.Drives {
			head := []byte{byte(d.Disk), 0}
			if d.ReadOnly {
				head[1] = 1
			}
			field(tagDrive, string(head)+d.Path+"\x00"+d.SubPath)
		}
	}
	if req.Op == OpDial {
		field(tagPort, string(binary.BigEndian.AppendUint16(nil, req.Port)))
	}
	if len(b) > maxRequest {
		return fmt.Errorf("%w: the variables exceed %d MiB", ErrRefused, maxRequest>>20)
	}
	return writeFrame(w, b)
}

// ReadRequest receives one request.
func ReadRequest(r io.Reader) (*Request, error) {
	b, err := readFrame(r, maxRequest)
	if err != nil {
		return nil, err
	}
	if len(b) == 0 {
		return nil, errors.New("empty request")
	}
	req := &Request{Op: b[0], Env: map[string]string{}}
	for b = b[1:]; len(b) > 0; {
		if len(b) < 5 || binary.BigEndian.Uint32(b[1:]) > uint32(len(b)-5) {
			return nil, errors.New("truncated field")
		}
		end := 5 + binary.BigEndian.Uint32(b[1:])
		req.set(b[0], b[5:end])
		b = b[end:]
	}
	return req, nil
}

func (req *Request) set(tag byte, value []byte) {
	switch tag {
	case tagTime:
		if len(value) == 8 {
			req.Time = time.Unix(0, int64(binary.BigEndian.Uint64(value)))
		}
	case tagEntropy:
		req.Entropy = value
	case tagToken:
		req.Token = string(value)
	case tagEnv:
		name, text, _ := strings.Cut(string(value), "=")
		req.Env[name] = text
	case tagUser:
		req.User = string(value)
	case tagWorkDir:
		req.WorkDir = string(value)
	case tagDrive:
		if len(value) >= 2 {
			path, subPath, _ := strings.Cut(string(value[2:]), "\x00")
			req.Drives = append(req.Drives, Drive{int(value[0]), path, subPath, value[1] != 0})
		}
	case tagPort:
		if len(value) == 2 {
			req.Port = binary.BigEndian.Uint16(value)
		}
	}
}

// WriteReply answers a request with its outcome.
func WriteReply(w io.Writer, outcome error) error {
	if outcome == nil {
		return writeFrame(w, nil)
	}
	text := outcome.Error()
	return writeFrame(w, []byte(text[:min(len(text), maxReply)]))
}

// ReadReply returns nil, an ErrRefused, or a failure of the connection.
func ReadReply(r io.Reader) error {
	b, err := readFrame(r, maxReply)
	if err == nil && len(b) > 0 {
		return fmt.Errorf("%w: %q", ErrRefused, b)
	}
	return err
}

func writeFrame(w io.Writer, body []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

func readFrame(r io.Reader, limit uint32) ([]byte, error) {
	var header [4]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(header[:])
	if size > limit {
		return nil, fmt.Errorf("%w: a frame of %d bytes exceeds the limit of %d", ErrRefused, size, limit)
	}
	b := make([]byte, size)
	_, err := io.ReadFull(r, b)
	return b, err
}
