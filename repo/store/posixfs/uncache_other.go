//go:build !linux

package posixfs

import "os"

func uncache(*os.File) {}
