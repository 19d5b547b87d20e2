package egress

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// resetForbidden wakes the programs that wait on a connection which the rules have
// cut. A reset needs the guest's sequence number, so it sends the guest a SYN in
// the peer's name. The guest answers with an ACK (RFC 5961), and the rules refuse that.
func (l *Link) resetForbidden() {
	err := l.ns.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return err
		}
		raw, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
		if err != nil {
			return os.NewSyscallError("socket", err)
		}
		defer unix.Close(raw)
		for _, flow := range flows {
			if peer := addressOf(flow.Forward.DstIP); flow.Forward.Protocol == unix.IPPROTO_TCP && l.forbids(peer) {
				// If it is lost, the guest learns when it next sends.
				_ = unix.Sendto(raw, synToGuest(peer, flow.Forward.DstPort, flow.Forward.SrcPort), 0, &unix.SockaddrInet4{Addr: guestIP.As4()})
			}
		}
		return nil
	})
	if err != nil && l.open.Err() == nil {
		l.router.log.Warn("cannot reset a sandbox's forbidden connections, which stay cut", "error", err)
	}
}

func (l *Link) forbids(peer netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.policy.denied.has(peer) && l.resolved[peer] == ""
}

// synToGuest returns an IP packet whose length and header checksum the kernel fills in.
func synToGuest(from netip.Addr, fromPort, toPort uint16) []byte {
	addresses := slices.Concat(from.AsSlice(), guestIP.AsSlice())
	segment := slices.Concat(big16(fromPort), big16(toPort), make([]byte, 8), []byte{5 << 4, tcpSYN}, make([]byte, 6))
	sum := uint32(unix.IPPROTO_TCP + len(segment))
	for word := range slices.Chunk(slices.Concat(addresses, segment), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	binary.BigEndian.PutUint16(segment[16:], ^uint16(sum))
	return slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, unix.IPPROTO_TCP, 0, 0}, addresses, segment)
}
