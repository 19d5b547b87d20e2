//go:build !linux

package osstest

import "syscall"

func dieWithParent(*syscall.SysProcAttr) {}
