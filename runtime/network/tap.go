package network

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/network/addr"
)

// Tap is the name of the tap device in every namespace. Snapshots remember it.
const Tap = "tap0"

// sysctls are set before the tap exists. A kernel may lack any of them.
var sysctls = [][2]string{
	{"ipv6/conf/default/disable_ipv6", "1"},
	// A restored guest remembers connections from its earlier namespaces. The
	// widest range makes meeting one rare, and TCP then resets it at once.
	{"ipv4/ip_local_port_range", "1024 65535"},
	// Knock on a booting guest every second instead of backing off.
	{"ipv4/tcp_syn_linear_timeouts", "60"},
	// Keep knocking for over 11 minutes, since a guest may be waiting for the store.
	{"ipv4/tcp_syn_retries", "12"},
	// A closed connection keeps the namespace alive for as long as it repeats its
	// farewell to a guest that is gone: by default, 100 s.
	{"ipv4/tcp_orphan_retries", "2"},
}

// configure sets up the calling thread's fresh namespace, with the link down.
func configure(user int) error {
	for _, s := range sysctls {
		err := os.WriteFile("/proc/sys/net/"+s[0], []byte(s[1]), 0)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EROFS) {
			return err
		}
	}
	if err := createTap(user); err != nil {
		return fmt.Errorf("create tap device: %w", err)
	}
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	link, err := h.LinkByName(Tap)
	if err != nil {
		return err
	}
	if err := h.LinkSetHardwareAddr(link, mac(addr.GatewayMAC)); err != nil {
		return fmt.Errorf("set gateway MAC: %w", err)
	}
	gateway := &net.IPNet{IP: net.ParseIP(addr.GatewayIP), Mask: net.CIDRMask(addr.PrefixLen, 32)}
	if err := h.AddrAdd(link, &netlink.Addr{IPNet: gateway}); err != nil {
		return fmt.Errorf("set gateway address: %w", err)
	}
	err = h.NeighAdd(&netlink.Neigh{
		LinkIndex:    link.Attrs().Index,
		State:        netlink.NUD_PERMANENT,
		IP:           net.ParseIP(addr.GuestIP),
		HardwareAddr: mac(addr.GuestMAC),
	})
	if err != nil {
		return fmt.Errorf("add the guest as a neighbour: %w", err)
	}
	return nil
}

// createTap makes the device persistent: a VMM's exit then merely detaches
// from it, and the slow removal is left to the namespace's clean-up.
func createTap(user int) error {
	fd, err := openTap()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// This fails where the user does not exist, and only root can run a VMM.
	_ = unix.IoctlSetInt(fd, unix.TUNSETOWNER, user)
	return unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
}

func openTap() (int, error) {
	req, err := unix.NewIfreq(Tap)
	if err != nil {
		return -1, err
	}
	req.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: "/dev/net/tun", Err: err}
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, req); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func checkTap() error {
	link, err := netlink.LinkByName(Tap)
	if err != nil {
		return fmt.Errorf("%s: %w", Tap, err)
	}
	if !bytes.Equal(link.Attrs().HardwareAddr, mac(addr.GatewayMAC)) {
		return fmt.Errorf("%s is not a gateway", Tap)
	}
	return nil
}

// Activate brings the link up. A plug-in calls it once its VMM has opened the
// tap, and from its return no packet is lost. In the opposite order the kernel
// would start the queue some time later, and drop the first SYN.
func (n *Namespace) Activate() error {
	fd, err := n.socket(unix.SOCK_DGRAM)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	req, err := unix.NewIfreq(Tap)
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_UP | unix.IFF_BROADCAST | unix.IFF_MULTICAST)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, req); err != nil {
		return fmt.Errorf("bring %s up: %w", Tap, err)
	}
	return nil
}

func mac(constant string) net.HardwareAddr {
	parsed, err := net.ParseMAC(constant)
	if err != nil {
		panic(err)
	}
	return parsed
}
