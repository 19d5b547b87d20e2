package qemu

import (
	"bytes"
	"errors"
	"os"
	"slices"
)

// A migration stream starts with a header, and then a section that names the machine:
//
//	"QEVM"  version (4 bytes)  |  0x07  length (4 bytes)  name  |  devices ...
const (
	streamHeader   = "QEVM\x00\x00\x00\x03"
	machineSection = "\x07\x00\x00\x00\x07microvm"
)

const (
	// savedName is where QEMU saves device state, in its working directory.
	savedName = "saved"
	maxState  = 15 << 20
)

// writeState stores saved device state as a stream that -incoming accepts, by
// adding the section that it lacks. Telling QEMU to do without that section
// instead makes 8.2 abort in a Dump.
func writeState(path string, saved []byte) error {
	devices, ok := bytes.CutPrefix(saved, []byte(streamHeader))
	if !ok || len(devices) == 0 {
		return errors.New("qemu saved no device state")
	}
	if devices[0] != machineSection[0] {
		saved = slices.Concat([]byte(streamHeader+machineSection), devices)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(saved)
	return errors.Join(err, file.Close())
}
