package vmm

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const recordName = "vmm.json"

// record names one process for all time, although process IDs are reused.
type record struct {
	PID     int    `json:"pid"`
	Started string `json:"started"` // the host's boot and the clock tick within it
	Info
}

// BootID names the host's current boot.
var BootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id)), err
})

func startTime(pid int) (string, error) {
	boot, err := BootID()
	if err != nil {
		return "", err
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, unix.ESRCH) {
		return "", fmt.Errorf("process %d: %w", pid, fs.ErrNotExist)
	}
	if err != nil {
		return "", err
	}
	// The start time is field 22. Field 2 is a name in brackets that may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 20 {
		return "", fmt.Errorf("process %d: unexpected status %q", pid, stat)
	}
	return boot + "/" + fields[19], nil
}

// writeRecord does not sync: no process outlives a crash of the host. A record only
// grows, so it needs no truncation either, which would make ext4 write it out.
func (p *Process) writeRecord() error {
	data, err := json.Marshal(record{p.pid, p.started, p.Info})
	if err != nil {
		return err
	}
	return withDescriptor(p.dir, func(dir int) error {
		fd, err := unix.Openat(dir, recordName, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return &fs.PathError{Op: "create", Path: recordName, Err: err}
		}
		file := os.NewFile(uintptr(fd), recordName)
		_, err = file.Write(data)
		return errors.Join(err, file.Close())
	})
}

// readRecord treats a record that was cut short as absent.
func readRecord(dir string) (record, error) {
	var r record
	data, err := os.ReadFile(filepath.Join(dir, recordName))
	if err == nil && (json.Unmarshal(data, &r) != nil || r.PID <= 0) {
		err = fmt.Errorf("%s is incomplete: %w", recordName, fs.ErrNotExist)
	}
	return r, err
}

// open returns an fs.ErrNotExist unless the recorded process is alive.
func (r record) open() (*pidfd, error) {
	gone := fmt.Errorf("process %d has ended: %w", r.PID, fs.ErrNotExist)
	fd, openErr := openPidfd(r.PID)
	// Checking after opening proves that the descriptor is for that process.
	started, err := startTime(r.PID)
	switch {
	case err != nil:
	case started != r.Started:
		err = gone
	case openErr != nil:
		err = openErr
	case fd.exited():
		err = gone
	default:
		return fd, nil
	}
	if fd != nil {
		fd.close()
	}
	return nil, err
}

// findUnrecorded finds a VMM whose parent died before recording it: the
// process whose error output is the console in dir.
func findUnrecorded(dir string) (record, error) {
	fifo, err := filepath.Abs(filepath.Join(dir, Console))
	if err == nil {
		fifo, err = filepath.EvalSymlinks(fifo)
	}
	if err != nil {
		return record{}, err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return record{}, err
	}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/2", pid)); target == fifo {
			started, err := startTime(pid)
			return record{PID: pid, Started: started}, err
		}
	}
	return record{}, fs.ErrNotExist
}
