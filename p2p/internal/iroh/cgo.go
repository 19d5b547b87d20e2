//go:build iroh

package iroh

// #cgo LDFLAGS: -laenv_iroh -lm -ldl
// #include "iroh.h"
import "C"

import (
	"errors"
	"unsafe"
)

// Available says whether this build has the library.
const Available = true

func call(f func(failure *C.char) C.int64_t) (handle, error) {
	var failure [C.IROH_ERROR_BYTES]C.char
	if result := f(&failure[0]); result >= 0 {
		return handle(result), nil
	}
	return 0, errors.New("iroh: " + C.GoString(&failure[0]))
}

func text(s string) *C.char { return (*C.char)(unsafe.Pointer(unsafe.StringData(s + "\x00"))) }

func first(p []byte) *C.uint8_t { return (*C.uint8_t)(&p[0]) }

func bind(address, relay string, key *Key, port *uint16) (handle, error) {
	return call(func(e *C.char) C.int64_t {
		return C.iroh_bind(text(address), text(relay), first(key[:]), (*C.uint16_t)(port), e)
	})
}

func (h handle) dial(key *Key, address string, millis uint64) (handle, error) {
	return call(func(e *C.char) C.int64_t {
		return C.iroh_dial(C.int64_t(h), first(key[:]), text(address), C.uint64_t(millis), e)
	})
}

func (h handle) accept(key *Key) (handle, error) {
	return call(func(e *C.char) C.int64_t { return C.iroh_accept(C.int64_t(h), first(key[:]), e) })
}

func (h handle) openStream(millis uint64) (handle, error) {
	return call(func(e *C.char) C.int64_t { return C.iroh_open_stream(C.int64_t(h), C.uint64_t(millis), e) })
}

func (h handle) acceptStream(millis uint64) (handle, error) {
	return call(func(e *C.char) C.int64_t { return C.iroh_accept_stream(C.int64_t(h), C.uint64_t(millis), e) })
}

func (h handle) read(p []byte, millis uint64) (int, error) {
	n, err := call(func(e *C.char) C.int64_t {
		return C.iroh_read(C.int64_t(h), first(p), C.size_t(len(p)), C.uint64_t(millis), e)
	})
	return int(n), err
}

func (h handle) write(p []byte, millis uint64) (int, error) {
	n, err := call(func(e *C.char) C.int64_t {
		return C.iroh_write(C.int64_t(h), first(p), C.size_t(len(p)), C.uint64_t(millis), e)
	})
	return int(n), err
}

// Close may be repeated.
func (h handle) Close() { C.iroh_free(C.int64_t(h)) }
