// Package spool holds a stream on disk, so that it can be read in any order.
package spool

import (
	"bufio"
	"fmt"
	"io"
	"os"
)

// File is what a stream held. Closing it frees the space.
type File struct {
	*os.File
	Size int64
}

// New keeps what write produces in a nameless file in the temporary directory.
func New(write func(io.Writer) error) (File, error) {
	f, err := os.CreateTemp("", "aenv-spool-")
	if err != nil {
		return File{}, fmt.Errorf("%w; TMPDIR chooses the directory", err)
	}
	size, err := fill(f, write)
	if err != nil {
		f.Close()
		return File{}, err
	}
	return File{f, size}, nil
}

func fill(f *os.File, write func(io.Writer) error) (int64, error) {
	if err := os.Remove(f.Name()); err != nil {
		return 0, err
	}
	out := bufio.NewWriterSize(f, 256<<10)
	if err := write(out); err != nil {
		return 0, err
	}
	if err := out.Flush(); err != nil {
		return 0, err
	}
	return f.Seek(0, io.SeekCurrent)
}

// Reader returns the stream from its start.
func (f File) Reader() *io.SectionReader { return io.NewSectionReader(f.File, 0, f.Size) }
