package machine

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/network/addr"
)

// CommandGroups is where each command gets a cgroup.
const CommandGroups = "/sys/fs/cgroup/aenv"

// Idle names a TCP connection to the outside, if there is one, also in a container. The host knows of its own.
func (*Machine) Idle() error {
	seen := map[string]bool{}
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, process := range processes {
		namespace, err := os.Readlink(process + "/ns/net")
		if err != nil || seen[namespace] {
			continue
		}
		seen[namespace] = true
		for _, file := range []string{"/net/tcp", "/net/tcp6"} {
			table, _ := os.ReadFile(process + file) // a kernel may lack IPv6
			if peer := outsidePeer(string(table), onOwnNetwork); peer.IsValid() {
				return fmt.Errorf("a connection to %s is open", peer)
			}
		}
	}
	return nil
}

// onOwnNetwork reports whether an address is reached without a gateway, as a container's is.
func onOwnNetwork(peer netip.Addr) bool {
	routes, err := netlink.RouteGet(peer.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Gw == nil
}

func outsidePeer(table string, inside func(netip.Addr) bool) netip.Addr {
	const established, connecting = "01", "02"
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) < 4 || fields[3] != established && fields[3] != connecting {
			continue
		}
		digits, _, _ := strings.Cut(fields[2], ":")
		raw, _ := hex.DecodeString(digits)
		for at := 0; at+4 <= len(raw); at += 4 { // it is printed in words of the machine's order
			binary.NativeEndian.PutUint32(raw[at:], binary.BigEndian.Uint32(raw[at:]))
		}
		peer, _ := netip.AddrFromSlice(raw)
		if peer = peer.Unmap(); !peer.IsLoopback() && peer.String() != addr.GatewayIP && peer.String() != addr.GuestIP && !inside(peer) {
			return peer
		}
	}
	return netip.Addr{}
}

var victimLine = regexp.MustCompile(`(?:Out of memory[^:\n]*|cgroup out of memory): Killed process (\d+) `)

// Victims lists the processes that the kernel has killed for lack of memory, as far
// as its log goes back.
func (*Machine) Victims() (pids []int) {
	log := make([]byte, 64<<10)
	n, _ := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, log) // without it, none is known
	for _, match := range victimLine.FindAllSubmatch(log[:max(n, 0)], -1) {
		pid, _ := strconv.Atoi(string(match[1]))
		pids = append(pids, pid)
	}
	return pids
}
