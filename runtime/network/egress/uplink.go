package egress

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"aenv/runtime/network"
)

// An uplink is a veth pair from a sandbox's namespace to the host. Neither end has
// an address. The kernel removes the pair with the namespace, so a crash leaks none.
const (
	uplinkName   = "uplink"
	devicePrefix = "aenv-"
	// uplinkIndex differs from that of the host's end, or else the kernel would
	// take up to a second to start the pair's queues.
	uplinkIndex = 1 << 30
)

var (
	// transit is link-local, so it collides with no routed network, and it is
	// clear of the addresses that clouds use.
	transit = spansOf(netip.MustParsePrefix("169.254.64.0/18"))[0]

	innerMAC = net.HardwareAddr{6, 0, 0xa9, 0xfe, 0x40, 0}
	outerMAC = net.HardwareAddr{6, 0, 0xa9, 0xfe, 0x40, 1}
)

// slot is a pair of transit addresses. Whoever made the host's device of that
// number owns them, so nodes that share a host need no other agreement.
type slot uint32

// slots counts slot 0, which stands for the host.
const slots = 1 << 13

func (s slot) device() string { return devicePrefix + strconv.Itoa(int(s)) }

// address is the source of a guest's flows, as the host sees them.
func (s slot) address() netip.Addr {
	return netip.AddrFrom4([4]byte(big32(uint32(transit.first) + 2*uint32(s))))
}

// serviceAddress, which is odd, is the source of the flows to an opened port. The
// host lets only those reach itself, so its rules do not depend on any node's options.
func (s slot) serviceAddress() netip.Addr { return s.address().Next() }

func slotOf(device string) (slot, bool) {
	digits, ours := strings.CutPrefix(device, devicePrefix)
	n, err := strconv.ParseUint(digits, 10, 32)
	return slot(n), ours && err == nil && 0 < n && n < slots
}

// uplink names the host's end of a pair.
type uplink struct {
	slot  slot
	index int
}

// addUplink makes a pair, still down, in the next free slot. Slots are taken in
// turn, so that the host has forgotten a slot's flows before it is used again.
func (h *host) addUplink(ns *network.Namespace) (uplink, error) {
	for range slots {
		s := slot(h.turn.Add(1) % slots)
		if s == 0 {
			continue
		}
		pair := &netlink.Veth{
			LinkAttrs: netlink.LinkAttrs{Name: uplinkName, Index: uplinkIndex, HardwareAddr: innerMAC, NumTxQueues: 1, NumRxQueues: 1},
			PeerName:  s.device(), PeerHardwareAddr: outerMAC, PeerNamespace: netlink.NsFd(h.namespace.Fd()),
		}
		err := ns.Do(func() error { return netlink.LinkAdd(pair) })
		if errors.Is(err, unix.EEXIST) {
			continue
		}
		if err != nil {
			return uplink{}, fmt.Errorf("create a veth pair: %w", err)
		}
		outer, err := netlink.LinkByName(s.device())
		if err != nil {
			return uplink{}, fmt.Errorf("find %s: %w", s.device(), err)
		}
		return uplink{s, outer.Attrs().Index}, nil
	}
	return uplink{}, fmt.Errorf("all %d uplinks of this host are in use", slots-1)
}

// connect lets packets flow. Neighbours are permanent, since the kernel keeps
// only about a thousand others for all namespaces together.
func (u uplink) connect(ns *network.Namespace) error {
	if err := setSysctl("ipv6/conf/"+u.slot.device()+"/disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	err := raise(u.index, innerMAC, &netlink.Route{
		Scope: netlink.SCOPE_LINK, Dst: &net.IPNet{IP: u.slot.address().AsSlice(), Mask: net.CIDRMask(31, 32)},
	}, u.slot.address(), u.slot.serviceAddress())
	if err != nil {
		return fmt.Errorf("set up %s: %w", u.slot.device(), err)
	}
	return ns.Do(func() error {
		hop := slot(0).serviceAddress()
		if err := raise(uplinkIndex, outerMAC, &netlink.Route{Gw: hop.AsSlice(), Flags: int(netlink.FLAG_ONLINK)}, hop); err != nil {
			return fmt.Errorf("set up a sandbox's uplink: %w", err)
		}
		return nil
	})
}

// raise brings a device up, with one route and the addresses of its other end.
func raise(index int, peer net.HardwareAddr, route *netlink.Route, addresses ...netip.Addr) error {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	if err := h.LinkSetUp(device(index)); err != nil {
		return err
	}
	for _, a := range addresses {
		if err := h.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: a.AsSlice(), HardwareAddr: peer}); err != nil {
			return err
		}
	}
	route.LinkIndex = index
	return h.RouteReplace(route)
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

// findUplink returns the pair that an earlier process gave a namespace, or the
// zero value. It removes one that is unwanted or leads to another host namespace.
func findUplink(ns *network.Namespace, wanted bool) (uplink, error) {
	var inner netlink.Link
	err := ns.Do(func() (err error) { inner, err = netlink.LinkByName(uplinkName); return err })
	if isMissing(err) {
		return uplink{}, nil
	} else if err != nil {
		return uplink{}, err
	}
	if outer, err := netlink.LinkByIndex(inner.Attrs().ParentIndex); err == nil && wanted {
		if s, ours := slotOf(outer.Attrs().Name); ours {
			return uplink{s, outer.Attrs().Index}, nil
		}
	}
	return uplink{}, ns.Do(func() error { return netlink.LinkDel(inner) })
}

func isMissing(err error) bool { return errors.As(err, new(netlink.LinkNotFoundError)) }

func (u uplink) exists() bool {
	outer, err := netlink.LinkByIndex(u.index)
	return err == nil && outer.Attrs().Name == u.slot.device()
}

// removeUplinks deletes pairs as one group, which waits for the kernel only once.
func removeUplinks(uplinks []uplink) error {
	group, members := 1<<30|rand.IntN(1<<30), 0
	for _, u := range uplinks {
		if u.exists() && netlink.LinkSetGroup(device(u.index), group) == nil {
			members++
		}
	}
	if members == 0 {
		return nil
	}
	request := nl.NewNetlinkRequest(unix.RTM_DELLINK, unix.NLM_F_ACK)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFLA_GROUP, nl.Uint32Attr(uint32(group))))
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("remove veth pairs: %w", err)
	}
	return nil
}

// setSysctl writes a setting of the calling thread's network namespace.
func setSysctl(name, value string) error {
	return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0)
}
