package machine

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"syscall"

	"aenv/runtime/guest/internal/tools"
)

// DaemonName is what the daemon is called beside systemd, whose shutdown spares names with an @.
const DaemonName = "@aenv-guest"

// maskedUnits would wait for a person, a terminal or a network manager, or set the clock.
var maskedUnits = []string{
	"getty.target", "getty@.service", "serial-getty@.service", "systemd-firstboot.service", "systemd-timesyncd.service", "systemd-networkd-wait-online.service",
}

// The daemon's descriptors, after the standard ones.
const readyFD, firstPortFD = 3, 4

// HandOver starts the daemon as a process of its own and, once that has mounted the drives, makes
// the image's systemd PID 1. It returns only if there is none, or on an error.
func (m *Machine) HandOver(ports Ports) error {
	systemd, missing := tools.Find("systemd", "/lib/systemd:/usr/lib/systemd")
	if missing != nil {
		return nil //nolint:nilerr // the host finds that out, and can tell its client
	}
	initialized, ready, err := os.Pipe()
	err = errors.Join(err, os.MkdirAll("/run/systemd/system", 0o755))
	for _, unit := range maskedUnits {
		err = errors.Join(err, os.Symlink(os.DevNull, "/run/systemd/system/"+unit))
	}
	files := []*os.File{os.Stdin, os.Stdout, os.Stderr, ready}
	for _, port := range ports {
		file, failed := port.(*net.TCPListener).File()
		files, err = append(files, file), errors.Join(err, failed)
	}
	if err == nil {
		_, err = os.StartProcess("/proc/self/exe", []string{DaemonName, m.Tools, strconv.Itoa(len(ports))}, &os.ProcAttr{Files: files, Sys: &syscall.SysProcAttr{Setsid: true}})
	}
	if err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	ready.Close()
	if _, err := io.ReadFull(initialized, make([]byte, 1)); err != nil {
		return fmt.Errorf("wait for the daemon: %w", err)
	}
	return fmt.Errorf("start %s: %w", systemd, syscall.Exec(systemd, []string{systemd}, nil))
}

// TakeOver is Boot for the process that HandOver starts. ready lets systemd begin.
func TakeOver(args []string) (m *Machine, ports Ports, ready func(), err error) {
	count, _ := strconv.Atoi(args[1]) // HandOver wrote it
	for i := range count {
		file := os.NewFile(uintptr(firstPortFD+i), "port")
		port, err := net.FileListener(file)
		if file.Close(); err != nil {
			return nil, nil, nil, err
		}
		ports = append(ports, quiet{port})
	}
	syscall.CloseOnExec(readyFD)
	m, err = open(args[0])
	return m, ports, func() { _, _ = syscall.Write(readyFD, []byte{1}) }, errors.Join(err, protectSelf())
}

// quiet is a listener whose idle connections keep no timers.
type quiet struct{ net.Listener }

func (q quiet) Accept() (net.Conn, error) {
	conn, err := q.Listener.Accept()
	if err == nil {
		_ = conn.(*net.TCPConn).SetKeepAlive(false) // fails only if it has ended
	}
	return conn, err
}
