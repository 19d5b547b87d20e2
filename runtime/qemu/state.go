package qemu

import (
	"bytes"
	"errors"
	"fmt"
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

// completeState makes saved device state a stream that -incoming accepts, by
// adding the section that it lacks. Telling QEMU to do without that section
// instead makes 8.2 abort in a Dump.
func completeState(path string) error {
	saved, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	devices, ok := bytes.CutPrefix(saved, []byte(streamHeader))
	if !ok || len(devices) == 0 {
		return fmt.Errorf("qemu saved no device state in %s", path)
	}
	if devices[0] == machineSection[0] {
		return nil
	}
	// Without truncation, which would make ext4 write the file out on closing.
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(slices.Concat([]byte(streamHeader+machineSection), devices))
	return errors.Join(err, file.Close())
}
