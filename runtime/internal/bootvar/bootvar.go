// Package bootvar names the variables that a guest's init gets from the kernel's command line.
package bootvar

const (
	// Modules is the device that holds the kernel's modules.
	Modules = "AENV_MODULES"
	// Systemd is set if the image's systemd is to become PID 1.
	Systemd = "AENV_SYSTEMD"
)
