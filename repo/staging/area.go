// Package staging keeps sealed captures until they are committed.
package staging

import "errors"

// ErrFull means that there is no room for another capture.
var ErrFull = errors.New("staging is full")
