package control

import (
	"encoding/binary"
	"errors"
	"io"
	"time"
)

// Metrics answers OpMetrics.
type Metrics struct {
	CPUBusy, CPUTotal           time.Duration
	CPUs                        int64
	MemUsed, MemTotal, MemCache int64
	DiskUsed, DiskTotal         int64
}

// fields lists them in their order on the wire, which may only grow.
func (m *Metrics) fields() []*int64 {
	return []*int64{(*int64)(&m.CPUBusy), (*int64)(&m.CPUTotal), &m.CPUs, &m.MemUsed, &m.MemTotal, &m.MemCache, &m.DiskUsed, &m.DiskTotal}
}

// Numbers is m as it is sent.
func (m Metrics) Numbers() (numbers []int64) {
	for _, n := range m.fields() {
		numbers = append(numbers, *n)
	}
	return numbers
}

// MetricsOf undoes Numbers. Those that an old daemon lacks are zero.
func MetricsOf(numbers []int64) (m Metrics) {
	fields := m.fields()
	for i := range min(len(fields), len(numbers)) {
		*fields[i] = numbers[i]
	}
	return m
}

// WriteNumbers sends a successful reply and the numbers in one write.
func WriteNumbers(w io.Writer, numbers []int64) error {
	b := binary.BigEndian.AppendUint32(make([]byte, 4), uint32(8*len(numbers)))
	for _, n := range numbers {
		b = binary.BigEndian.AppendUint64(b, uint64(n))
	}
	_, err := w.Write(b)
	return err
}

// ReadNumbers receives what follows the reply. None is negative.
func ReadNumbers(r io.Reader) (numbers []int64, err error) {
	b, err := readFrame(r, 16*MaxRanges)
	for ; err == nil && len(b) >= 8; b = b[8:] {
		if numbers = append(numbers, int64(binary.BigEndian.Uint64(b))); b[0] >= 0x80 {
			return nil, errors.New("a negative number")
		}
	}
	return numbers, err
}
