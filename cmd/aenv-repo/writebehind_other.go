//go:build !linux

package main

import "os"

// writeBehind is a plain file where the kernel cannot be told to start writing.
type writeBehind struct{ *os.File }
