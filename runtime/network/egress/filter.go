package egress

import (
	"errors"
	"math/rand/v2"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

// The table in a sandbox's namespace holds the guards and that sandbox's rules.
// It judges every packet of a flow, so a change needs no flow to be forgotten.
var (
	linkTable  = &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "aenv"}
	closedSet  = &nftables.Set{Table: linkTable, ID: 1, Name: "closed", KeyType: nftables.TypeIPAddr, Interval: true}
	privateSet = &nftables.Set{Table: linkTable, ID: 2, Name: "private", KeyType: nftables.TypeIPAddr, Interval: true}
	deniedSet  = &nftables.Set{Table: linkTable, ID: 3, Name: "denied", KeyType: nftables.TypeIPAddr, Interval: true}
	// resolvedSet has the addresses of allowed names, each with a name as its comment.
	resolvedSet = &nftables.Set{Table: linkTable, ID: 4, Name: "resolved", KeyType: nftables.TypeIPAddr}
	rulesChain  = &nftables.Chain{Table: linkTable, Name: "rules"}

	guestIP   = netip.MustParseAddr(addr.GuestIP)
	gatewayIP = netip.MustParseAddr(addr.GatewayIP)
	tapName   = []byte(network.Tap + "\x00")
	fromGuest = inDevice.is(tapName...)
)

// writeGuards queues all of the table, with an empty chain for the sandbox's rules.
func (f *firewall) writeGuards(g *guards, s slot) (err error) {
	f.reset(linkTable)
	for _, set := range []*nftables.Set{closedSet, privateSet, deniedSet, resolvedSet} {
		err = errors.Join(err, f.AddSet(set, nil))
	}
	err = errors.Join(err, f.fill(closedSet, g.closed), f.fill(privateSet, g.private))

	var private, translate []clause
	for _, service := range g.services {
		for _, kind := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			covered := rule(flowPeer.within(spansOf(service.prefix)[0]), flow(expr.CtKeyPROTOCOL).is(kind),
				flowPort.between(big16(service.first), big16(service.last)))
			private = append(private, rule(covered, back))
			translate = append(translate, rule(fromGuestAddress, covered, translateTo(s.serviceAddress())))
		}
	}
	f.chain(&nftables.Chain{Table: linkTable, Name: "refuse"}, refusal...)
	f.chain(&nftables.Chain{Table: linkTable, Name: "private"}, append(private, refuse)...)
	f.chain(rulesChain)
	// Every flow takes an entry in the host's table too, which outlasts it by minutes.
	f.chain(&nftables.Chain{Table: linkTable, Name: "admit"},
		rule(clause{&expr.Limit{
			Type: expr.LimitTypePkts, Over: true, Unit: expr.LimitTimeSecond,
			Rate: uint64(max(g.maxConnections/16, minConnectionRate)), Burst: max(g.maxConnections, minConnectionRate),
		}}, refuse),
		rule(clause{&expr.Connlimit{Count: g.maxConnections, Flags: expr.NFT_CONNLIMIT_F_INV}}, refuse),
		accept)

	// Traffic between the node and the guest is not tracked, so no limit can stop it.
	untracked := clause{&expr.Notrack{}}
	f.chain(hook(linkTable, "prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw),
		rule(fromGuest, ipSource.isNot(guestIP.AsSlice()...), drop),
		rule(fromGuest, ipVersion.isNot(0x45), drop), // an option could hold a source route
		rule(fromGuest, ipTarget.is(gatewayIP.AsSlice()...), untracked))
	f.chain(hook(linkTable, "output", nftables.ChainHookOutput, nftables.ChainPriorityRaw),
		rule(outDevice.is(tapName...), untracked))
	f.chain(hook(linkTable, "input", nftables.ChainHookInput, nftables.ChainPriorityFilter),
		rule(inDevice.isNot(tapName...), drop))
	f.chain(hook(linkTable, "forward", nftables.ChainHookForward, nftables.ChainPriorityFilter),
		rule(isStray, fromGuest, refuse),
		rule(isStray, drop),
		rule(inDevice.isNot(tapName...), isOpening, drop),
		notePeer,
		rule(notedPeer.in(closedSet), refuse),
		rule(notedPeer.in(privateSet), jump("private")),
		jump(rulesChain.Name),
		rule(flowStatus.hasAny(statusConfirmed), accept),
		// A restored guest's old connections end here, as they do not start with a SYN.
		rule(protocol.is(unix.IPPROTO_TCP), tcpFlags.masked(tcpFIN|tcpSYN|tcpRST|tcpACK).is(tcpSYN), goTo("admit")),
		rule(protocol.is(unix.IPPROTO_UDP), goTo("admit")),
		rule(protocol.is(unix.IPPROTO_ICMP), goTo("admit")),
		refuse)
	f.chain(hook(linkTable, "postrouting", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource),
		append(translate, rule(fromGuestAddress, translateTo(s.address())))...)
	return err
}

// minConnectionRate is how many flows a guest may open each second, however few it may keep.
const minConnectionRate = 64

var fromGuestAddress = ipSource.is(guestIP.AsSlice()...)

func translateTo(source netip.Addr) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: source.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
	}
}

// writeRules queues the replacement of a sandbox's rules.
func (f *firewall) writeRules(denied spans, resolved map[netip.Addr]string) error {
	// A marked flow goes on when newer answers push its address out of the set,
	// but not under the next rules, which have another mark.
	mark := native32(rand.Uint32() | 1)
	f.FlushChain(rulesChain)
	f.chain(rulesChain,
		rule(notedPeer.notIn(deniedSet), back),
		rule(flowMark.is(mark...), back),
		rule(notedPeer.in(resolvedSet), clause{
			&expr.Immediate{Register: 1, Data: mark},
			&expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true},
		}, back),
		refuse)
	f.FlushSet(resolvedSet)
	return errors.Join(f.fill(deniedSet, denied), f.writeResolved(nil, resolved))
}

// maxComment is the limit of the nft program.
const maxComment = 128

// writeResolved queues what turns one content of the resolved set into another.
func (f *firewall) writeResolved(from, to map[netip.Addr]string) error {
	var gone, added []nftables.SetElement
	for a := range from {
		if to[a] == "" {
			gone = append(gone, nftables.SetElement{Key: a.AsSlice()})
		}
	}
	for a, name := range to {
		if from[a] == "" {
			if len(name) > maxComment {
				name = "" // after an adoption the guest has to ask for it again
			}
			added = append(added, nftables.SetElement{Key: a.AsSlice(), Comment: bare(name)})
		}
	}
	return errors.Join(f.remove(resolvedSet, gone), f.add(resolvedSet, added))
}

// readResolved returns what an earlier process left in the resolved set.
func (f *firewall) readResolved() (map[string][]netip.Addr, error) {
	elements, err := f.GetSetElements(resolvedSet)
	resolved := map[string][]netip.Addr{}
	for _, e := range elements {
		if a, ok := netip.AddrFromSlice(e.Key); ok {
			resolved[e.Comment] = append(resolved[e.Comment], a)
		}
	}
	return resolved, err
}
