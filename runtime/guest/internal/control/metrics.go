package control

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"time"
)

// Metrics answers OpMetrics.
type Metrics struct {
	CPUBusy, CPUTotal           time.Duration
	CPUs                        int64
	MemUsed, MemTotal, MemCache int64
	DiskUsed, DiskTotal         int64
}

// numbers lists the fields in their order on the wire, which may only grow.
func (m *Metrics) numbers() []*int64 {
	return []*int64{(*int64)(&m.CPUBusy), (*int64)(&m.CPUTotal), &m.CPUs, &m.MemUsed, &m.MemTotal, &m.MemCache, &m.DiskUsed, &m.DiskTotal}
}

// WriteMetrics sends a successful reply and m in one write.
func WriteMetrics(w io.Writer, m Metrics) error {
	numbers := m.numbers()
	b := binary.BigEndian.AppendUint32(make([]byte, 4), uint32(8*len(numbers)))
	for _, n := range numbers {
		b = binary.BigEndian.AppendUint64(b, uint64(*n))
	}
	_, err := w.Write(b)
	return err
}

// ReadMetrics receives what follows the reply. Numbers that an old daemon lacks are zero.
func ReadMetrics(r io.Reader) (m Metrics, err error) {
	b, err := readFrame(r, maxReply)
	if err != nil {
		return m, err
	}
	numbers := m.numbers()
	for i := range min(len(numbers), len(b)/8) {
		*numbers[i] = int64(binary.BigEndian.Uint64(b[8*i:]))
	}
	if slices.ContainsFunc(numbers, func(n *int64) bool { return *n < 0 }) {
		return Metrics{}, errors.New("a negative number")
	}
	return m, nil
}
