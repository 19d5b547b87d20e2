package machine

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// lazyTables keeps ext4 from writing zeros over the inode tables that it has not used yet.
const lazyTables = "noinit_itable"

const resizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS

// extend grows the ext4 that is mounted on dir to the end of its device.
func extend(device, dir string) error {
	disk, err := os.Open(device)
	if err != nil {
		return err
	}
	defer disk.Close()
	var super struct{ _, Blocks, _, _, _, _, BlockShift uint32 }
	size, err := disk.Seek(0, io.SeekEnd)
	if err == nil {
		err = binary.Read(io.NewSectionReader(disk, 1024, 1024), binary.LittleEndian, &super)
	}
	blocks := uint64(size) >> (10 + super.BlockShift)
	if err != nil || blocks <= uint64(super.Blocks) {
		return err
	}
	top, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	remount := func(options string) error {
		return mount{"", dir, "", unix.MS_REMOUNT | unix.MS_NOATIME, options}.apply()
	}
	// With lazyTables the kernel would write the new tables at once.
	return errors.Join(remount("init_itable"), ioctl(int(top.Fd()), resizeFS, unsafe.Pointer(&blocks)), remount(lazyTables))
}
