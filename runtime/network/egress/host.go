package egress

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// The host's tables are the same for every node, and the last to leave removes them.
var (
	hostTable = &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "aenv"}
	// fenceTable exists if a node turned forwarding on. It confines that to sandboxes.
	fenceTable = &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "aenv-fence"}

	fromUplink = inDevice.is([]byte(devicePrefix)...)
	toUplink   = outDevice.is([]byte(devicePrefix)...)
)

const forwarding = "ipv4/ip_forward"

// host is the node's own network namespace. But for addUplink, its methods must not overlap.
type host struct {
	// namespace bears a shared lock for each node that runs in it.
	namespace *os.File
	log       *slog.Logger
	turn      atomic.Uint32
	fenced    bool
	warned    map[string]bool
}

func openHost(log *slog.Logger) (*host, error) {
	namespace, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	h := &host{namespace: namespace, log: log, warned: map[string]bool{}}
	h.turn.Store(rand.Uint32())
	// Only a node that is tidying up holds the lock alone.
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if err = h.lock(unix.LOCK_SH); !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			break
		}
	}
	if err != nil {
		namespace.Close()
		return nil, fmt.Errorf("lock the host's network namespace: %w", err)
	}
	if err := withFirewall(func(f *firewall) error { return h.install(f, true) }); err != nil {
		_ = h.close()
		return nil, err
	}
	h.passFirewalls()
	return h, nil
}

func (h *host) lock(how int) error { return unix.Flock(int(h.namespace.Fd()), how|unix.LOCK_NB) }

func withFirewall(use func(*firewall) error) error {
	f, err := dialFirewall()
	if err != nil {
		return err
	}
	defer f.close()
	return use(f)
}

// has reports which of the host's two tables exist.
func (f *firewall) has() (table, fence bool, err error) {
	tables, err := f.ListTablesOfFamily(nftables.TableFamilyIPv4)
	if err != nil {
		return false, false, fmt.Errorf("list nftables tables: %w", err)
	}
	named := func(name string) bool {
		return slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == name })
	}
	return named(hostTable.Name), named(fenceTable.Name), nil
}

// repair puts back what a reload of the host's firewall or settings has removed.
func (h *host) repair() {
	if err := withFirewall(func(f *firewall) error { return h.install(f, false) }); err != nil {
		h.warnOnce("cannot check or restore the host's rules for sandboxes", err)
	}
}

func (h *host) install(f *firewall, first bool) error {
	// Read in this order, since another node writes in the opposite one.
	setting, err := os.ReadFile("/proc/sys/net/" + forwarding)
	if err != nil {
		return err
	}
	off := bytes.HasPrefix(setting, []byte("0"))
	table, fence, err := f.has()
	if err != nil {
		return err
	}
	// If the fence alone is gone, the operator wants the host to route.
	h.fenced = off || fence || h.fenced && !table
	if table && !off && !first {
		return nil
	}
	f.writeHost()
	if h.fenced {
		f.reset(fenceTable)
		f.chain(hook(fenceTable, "forward", nftables.ChainHookForward, nftables.ChainPriorityFilter),
			rule(fromUplink, accept), rule(toUplink, accept), drop)
	}
	if err := f.commit(); err != nil {
		return err
	}
	if !first {
		h.log.Warn("the host's rules or forwarding for sandboxes had been removed, and are restored")
	}
	if !off {
		return nil
	}
	h.log.Info("turning IPv4 forwarding on for sandboxes alone; to let this host route for others too, delete the nftables table " + fenceTable.Name)
	return setSysctl(forwarding, "1")
}

func (f *firewall) writeHost() {
	notToService := ipSource.masked(0, 0, 0, 1).is(0, 0, 0, 0)
	isSYN := rule(protocol.is(unix.IPPROTO_TCP), tcpFlags.masked(tcpSYN).is(tcpSYN))
	f.reset(hostTable)
	f.chain(&nftables.Chain{Table: hostTable, Name: "refuse"}, refusal...)
	f.chain(hook(hostTable, "input", nftables.ChainHookInput, nftables.ChainPriorityFilter),
		rule(fromUplink, notToService, refuse))
	// It comes before other firewalls, which might drop in silence what it refuses.
	f.chain(hook(hostTable, "forward", nftables.ChainHookForward, nftables.ChainPriorityMangle),
		rule(fromUplink, toUplink, refuse),
		rule(fromUplink, isStray, drop), // it would leave untranslated
		// A port that the host publishes for a container is one of its own services.
		rule(fromUplink, flowStatus.hasAny(statusDestinationNAT), notToService, refuse),
		rule(fromUplink, isSYN, fitSegmentsToRoute),
		rule(toUplink, isSYN, fitSegmentsToRoute),
		rule(toUplink, isReply, accept),
		rule(toUplink, drop))
	f.chain(hook(hostTable, "postrouting", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource),
		rule(ipSource.within(transit), clause{&expr.Masq{}}))
}

// fitSegmentsToRoute lowers a SYN's maximum segment size on a host whose MTU is below the guest's.
var fitSegmentsToRoute = clause{
	&expr.Rt{Register: 1, Key: expr.RtTCPMSS},
	&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
	&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: 2, Offset: 2, Len: 2},
}

func (h *host) warnOnce(message string, err error) {
	if !h.warned[message] {
		h.warned[message] = true
		h.log.Warn(message, "error", err)
	}
}

// forgetFlows deletes the host's entries for flows whose sandbox is gone. An
// established one would otherwise stay for five days.
func (h *host) forgetFlows() {
	_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, vacancies{})
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		h.warnOnce("cannot delete the connection-tracking entries of past sandboxes", err)
	}
}

// vacancies matches the flows of slots without a device. It looks only once the
// flows have been listed, so it cannot mistake those of a new link.
type vacancies map[slot]bool

func (v vacancies) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	source := number(addressOf(flow.Forward.SrcIP))
	if source < transit.first || source >= transit.end {
		return false
	}
	s := slot((source - transit.first) / 2)
	if _, known := v[s]; !known {
		_, err := netlink.LinkByName(s.device())
		v[s] = isMissing(err)
	}
	return v[s]
}

// close leaves the host as it was found, unless another node or a sandbox still needs it.
func (h *host) close() error {
	defer h.namespace.Close()
	// Of nodes that stop together, the last gets the lock, as each lets go first.
	_ = h.lock(unix.LOCK_UN)
	if alone := h.lock(unix.LOCK_EX) == nil; !alone {
		return nil
	}
	// A child that is between fork and exec shares the descriptor, and would keep the lock.
	defer func() { _ = h.lock(unix.LOCK_UN) }()
	devices, err := netlink.LinkList()
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 10; tries++ {
		devices, err = netlink.LinkList()
	}
	if err != nil {
		return fmt.Errorf("list the host's devices: %w", err)
	}
	if slices.ContainsFunc(devices, func(d netlink.Link) bool { _, ours := slotOf(d.Attrs().Name); return ours }) {
		return nil
	}
	return errors.Join(withFirewall(uninstall), withFirewall(removePasses))
}

func uninstall(f *firewall) error {
	table, fence, err := f.has()
	if err != nil {
		return err
	}
	if fence {
		if err := setSysctl(forwarding, "0"); err != nil {
			return err
		}
		f.DelTable(fenceTable)
	}
	if table {
		f.DelTable(hostTable)
	}
	return f.commit()
}
