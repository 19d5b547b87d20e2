// Package pid1 is the program that a guest's kernel starts.
package pid1

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"aenv/runtime/guest"
	"aenv/runtime/guest/internal/daemon"
	"aenv/runtime/guest/internal/machine"
	"aenv/runtime/guest/internal/sudo"
	"aenv/runtime/network/addr"
)

// Main sets the machine up and serves the daemon. It never returns: a fatal
// error goes to the console and reboots the guest, which ends its VMM.
// Under the name sudo, the program stands in for that instead.
func Main() {
	log.SetFlags(0)
	if len(os.Args) > 0 && filepath.Base(os.Args[0]) == "sudo" {
		if err := sudo.Run(os.Args[1:]); err != nil {
			log.Fatal("sudo: ", err)
		}
		os.Exit(0)
	}
	log.SetPrefix("aenv-guest: ")
	if os.Getpid() != 1 {
		log.Fatalf("this is the init of a guest (daemon version %s), and runs only as PID 1", guest.Version)
	}
	log.Print("fatal: ", run())
	machine.Reboot()
}

func run() error {
	m, err := machine.Boot()
	if err != nil {
		return err
	}
	api, err := listen(guest.Port)
	if err != nil {
		return err
	}
	control, err := listen(guest.ControlPort)
	if err != nil {
		return err
	}
	go m.ReturnIdleCache()
	d := daemon.New(daemon.Config{Machine: m, Host: netip.MustParseAddr(addr.GatewayIP), Etc: "/etc", Tools: m.Tools, Groups: machine.CommandGroups})
	return d.Serve(api, control)
}

// listen opens a plain TCP port whose idle connections keep no timers.
func listen(port int) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", fmt.Sprintf(":%d", port))
}
