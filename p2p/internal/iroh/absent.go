//go:build !iroh

package iroh

import "errors"

// Available says whether this build has the library.
const Available = false

func bind(string, string, *Key, *uint16) (handle, error) { return 0, errors.ErrUnsupported }
func (handle) dial(*Key, string, uint64) (handle, error) { return 0, errors.ErrUnsupported }
func (handle) accept(*Key) (handle, error)               { return 0, errors.ErrUnsupported }
func (handle) openStream(uint64) (handle, error)         { return 0, errors.ErrUnsupported }
func (handle) acceptStream(uint64) (handle, error)       { return 0, errors.ErrUnsupported }
func (handle) read([]byte, uint64) (int, error)          { return 0, errors.ErrUnsupported }
func (handle) write([]byte, uint64) (int, error)         { return 0, errors.ErrUnsupported }

// Close may be repeated.
func (handle) Close() {}
