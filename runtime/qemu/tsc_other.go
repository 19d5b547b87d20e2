//go:build !amd64

package qemu

import "errors"

func hostTSCKHz() (int, error) {
	return 0, errors.New("the QEMU runtime needs an x86-64 host")
}
