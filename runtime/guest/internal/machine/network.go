package machine

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"aenv/runtime/network/addr"
)

const nic = "eth0"

// setUpNetwork uses ioctls: five of them do not justify a netlink library in
// every guest's memory.
func setUpNetwork() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open a socket: %w", err)
	}
	defer unix.Close(fd)
	if err := linkUp(fd, "lo"); err != nil {
		return err
	}
	ip := net.ParseIP(addr.GuestIP).To4()
	if err := await(nic, func() error { return setAddress(fd, unix.SIOCSIFADDR, ip) }); err != nil {
		return err
	}
	if err := setAddress(fd, unix.SIOCSIFNETMASK, net.CIDRMask(addr.PrefixLen, 32)); err != nil {
		return err
	}
	if err := sysctl("net/ipv6/conf/"+nic+"/disable_ipv6", "1"); err != nil {
		return err
	}
	if err := linkUp(fd, nic); err != nil {
		return err
	}
	return addGateway(fd)
}

func linkUp(fd int, name string) error {
	req, err := unix.NewIfreq(name)
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, req)
	}
	if err == nil {
		req.SetUint16(req.Uint16() | unix.IFF_UP)
		err = unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, req)
	}
	if err != nil {
		return fmt.Errorf("bring up %s: %w", name, err)
	}
	return nil
}

func setAddress(fd int, request uint, value []byte) error {
	req, err := unix.NewIfreq(nic)
	if err == nil {
		err = req.SetInet4Addr(value)
	}
	if err == nil {
		err = unix.IoctlIfreq(fd, request, req)
	}
	if err != nil {
		return fmt.Errorf("set the address of %s: %w", nic, err)
	}
	return nil
}

// arpRequest is the kernel's struct arpreq.
type arpRequest struct {
	ip       unix.RawSockaddrInet4
	linkType uint16
	mac      [14]byte
	flags    int32
	_        unix.RawSockaddrInet4
	device   [unix.IFNAMSIZ]byte
}

// routeRequest is the kernel's struct rtentry on 64-bit machines.
type routeRequest struct {
	_                          uint64
	destination, gateway, mask unix.RawSockaddrInet4
	flags                      uint16
	_                          [62]byte
}

// addGateway adds the default route and a permanent neighbour, so that a
// restored guest answers without asking for the gateway first.
func addGateway(fd int) error {
	const completeAndPermanent = 0x02 | 0x04 // ATF_COM | ATF_PERM
	mac, err := net.ParseMAC(addr.GatewayMAC)
	if err != nil {
		return err
	}
	anywhere := unix.RawSockaddrInet4{Family: unix.AF_INET}
	gateway := unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: [4]byte(net.ParseIP(addr.GatewayIP).To4())}

	neighbour := arpRequest{ip: gateway, linkType: unix.ARPHRD_ETHER, flags: completeAndPermanent}
	copy(neighbour.mac[:], mac)
	copy(neighbour.device[:], nic)
	if err := ioctl(fd, unix.SIOCSARP, unsafe.Pointer(&neighbour)); err != nil {
		return fmt.Errorf("add the gateway as a neighbour: %w", err)
	}
	route := routeRequest{destination: anywhere, gateway: gateway, mask: anywhere, flags: unix.RTF_UP | unix.RTF_GATEWAY}
	if err := ioctl(fd, unix.SIOCADDRT, unsafe.Pointer(&route)); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	return nil
}

// sysctl changes a kernel setting, if this kernel has it.
func sysctl(name, value string) error {
	err := os.WriteFile("/proc/sys/"+name, []byte(value), 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
