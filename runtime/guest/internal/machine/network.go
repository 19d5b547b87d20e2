package machine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/guest"
	"aenv/runtime/network/addr"
)

// The virtual hardware is nic at first. Once it is hidden, a veth of that name takes its place.
const nic, hiddenNIC, hiddenPeer = "eth0", "host", "guest"

// Ports are the daemon's: its API, its control port, and perhaps its API for the guest's own programs.
type Ports []net.Listener

// setUpNetwork keeps the hardware and the daemon's ports in a network namespace of their own,
// where no firewall, route or address of the guest's counts. All other traffic goes through.
func setUpNetwork() (Ports, error) {
	if err := await(nic, func() error { _, err := os.Stat("/sys/class/net/" + nic); return err }); err != nil {
		return nil, err
	}
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	if err := netlink.LinkSetUp(loopback); err != nil {
		return nil, fmt.Errorf("bring up lo: %w", err)
	}
	ports, err := hideHardware()
	if errors.Is(err, errNoLink) {
		log.Print("the guest's firewall and routes will apply to its daemon: ", err)
		ports, err = listen(guest.Port, guest.ControlPort)
	} else if err == nil {
		var own Ports
		own, err = listen(guest.Port)
		ports = append(ports, own...)
	}
	if err != nil {
		return nil, err
	}
	return ports, errors.Join(
		bringUp(nic), netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(addr.GatewayIP)}),
		sysctl("net/ipv4/ip_local_reserved_ports", fmt.Sprint(guest.ControlPort, "-", guest.Port)),
	)
}

var errNoLink = errors.New("the kernel lacks veth, sch_ingress, cls_u32 or act_mirred")

// hideHardware returns the ports beside the hardware. After errNoLink, all is as it was.
func hideHardware() (ports Ports, err error) {
	hardware, err := netlink.LinkByName(nic)
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer home.Close()
	outside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer outside.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, fmt.Errorf("%w: %w", errNoLink, err)
	}
	defer func() { err = errors.Join(err, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET)) }()

	pair := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: nic, PeerHardwareAddr: hardware.Attrs().HardwareAddr}
	pair.Name, pair.PeerTxQLen = hiddenPeer, -1
	// Diverting the pair to itself shows that the kernel can, while the hardware is still in its place.
	if err := errors.Join(sysctl("net/ipv6/conf/default/disable_ipv6", "1"), netlink.LinkAdd(pair), divert(pair, pair)); err != nil {
		return nil, fmt.Errorf("%w: %w", errNoLink, err)
	}
	standIn, err := netlink.LinkByName(nic)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(outside.LinkSetName(hardware, hiddenNIC), outside.LinkSetNsPid(hardware, unix.Gettid())); err != nil {
		return nil, fmt.Errorf("hide %s: %w", nic, err)
	}
	if hardware, err = netlink.LinkByName(hiddenNIC); err != nil {
		return nil, err
	}
	if err := errors.Join(
		netlink.LinkSetNsFd(standIn, int(home.Fd())), netlink.QdiscDel(ingress(pair)),
		divert(pair, hardware), divert(hardware, pair), keepOwnPorts(hardware), netlink.LinkSetUp(pair), bringUp(hiddenNIC),
	); err != nil {
		return nil, fmt.Errorf("join %s to its stand-in: %w", nic, err)
	}
	return listen(guest.Port, guest.ControlPort)
}

func ingress(link netlink.Link) *netlink.Ingress {
	return &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}}
}

// divert sends all that one link receives out of another.
func divert(from, to netlink.Link) error {
	return errors.Join(netlink.QdiscAdd(ingress(from)), netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: from.Attrs().Index, Parent: ingress(from).Handle, Priority: 2, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{netlink.NewMirredAction(to.Attrs().Index)},
	}))
}

// keepOwnPorts exempts from divert what the gateway sends to the daemon, whose ports differ in their last bit.
func keepOwnPorts(link netlink.Link) error {
	return netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: link.Attrs().Index, Parent: ingress(link).Handle, Priority: 1, Protocol: unix.ETH_P_IP},
		ClassId:     1,
		Sel: &netlink.TcU32Sel{Flags: netlink.TC_U32_TERMINAL, Keys: []netlink.TcU32Key{
			{Off: 8, Mask: 0xff << 16, Val: unix.IPPROTO_TCP << 16},
			{Off: 12, Mask: 1<<32 - 1, Val: binary.BigEndian.Uint32(net.ParseIP(addr.GatewayIP).To4())},
			{Off: 20, Mask: 0xfffe, Val: guest.ControlPort},
		}},
	})
}

// bringUp gives a link the guest's address and a permanent neighbour, so that a
// restored guest answers without asking for the gateway first.
func bringUp(name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	gateway, _ := net.ParseMAC(addr.GatewayMAC) // a constant
	return errors.Join(
		sysctl("net/ipv6/conf/"+name+"/disable_ipv6", "1"),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(addr.GuestIP), Mask: net.CIDRMask(addr.PrefixLen, 32)}}),
		netlink.LinkSetUp(link),
		netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(addr.GatewayIP), HardwareAddr: gateway}),
	)
}

// listen opens plain TCP ports whose idle connections keep no timers.
func listen(numbers ...int) (ports Ports, _ error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	for _, number := range numbers {
		l, err := config.Listen(context.Background(), "tcp", fmt.Sprint(":", number))
		if err != nil {
			return nil, err
		}
		ports = append(ports, l)
	}
	return ports, nil
}
