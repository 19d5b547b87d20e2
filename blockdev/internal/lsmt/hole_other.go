//go:build !linux

package lsmt

import (
	"errors"
	"os"
)

// punchHole is only for the uppers of a node, which runs on Linux.
func punchHole(*os.File, int64, int64) error { return errors.ErrUnsupported }
