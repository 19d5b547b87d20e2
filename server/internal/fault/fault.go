// Package fault classes the node's errors by what a client should do about them.
package fault

import (
	"errors"
	"fmt"
)

// The classes. An error of none of them is the node's own fault.
var (
	ErrInvalid     = errors.New("invalid request")
	ErrNotFound    = errors.New("not found")
	ErrConflict    = errors.New("wrong state")
	ErrBusy        = errors.New("try again later")
	ErrFull        = errors.New("no room")
	ErrUnsupported = errors.New("not supported")
)

type classed struct {
	error
	class error
}

func (e classed) Unwrap() []error { return []error{e.class, e.error} }

// New formats an error of the given class, whose own text stays out of the message.
func New(class error, format string, args ...any) error {
	return classed{fmt.Errorf(format, args...), class}
}
