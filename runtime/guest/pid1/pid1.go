// Package pid1 is the program that a guest's kernel starts.
package pid1

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"

	"aenv/runtime/guest"
	"aenv/runtime/guest/internal/daemon"
	"aenv/runtime/guest/internal/machine"
	"aenv/runtime/network/addr"
)

// Main sets the machine up and serves the daemon. It never returns: a fatal
// error goes to the console and reboots the guest, which ends its VMM.
func Main() {
	log.SetFlags(0)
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
	d := daemon.New(daemon.Config{Machine: m, Host: netip.MustParseAddr(addr.GatewayIP), Etc: "/etc"})
	return d.Serve(api, control)
}

// listen opens a plain TCP port whose idle connections keep no timers.
func listen(port int) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", fmt.Sprintf(":%d", port))
}
