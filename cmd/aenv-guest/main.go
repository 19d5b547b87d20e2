//go:build linux

// Command aenv-guest is init and the E2B-compatible daemon inside every guest.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import "aenv/runtime/guest/pid1"

func main() { pid1.Main() }
