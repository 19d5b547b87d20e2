package egress

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// ruleSets are the sets behind one version of a sandbox's rules. Rules that deny
// nothing have none. Each version gets new ones, filled before any rule uses them:
// the kernel swaps rules in one step, but a packet can find a set empty while a
// transaction refills it (seen on Linux 6.12).
type ruleSets struct {
	// mark is on the flows that this version has allowed by name.
	mark   uint32
	denied *nftables.Set
	// resolved has the addresses of allowed names, each with a name as its comment.
	resolved *nftables.Set
}

const resolvedPrefix = "resolved-"

func (s *ruleSets) list() []*nftables.Set {
	if s == nil {
		return nil
	}
	return []*nftables.Set{s.denied, s.resolved}
}

// makeSets commits new sets, which nothing uses yet.
func (f *firewall) makeSets(denied spans, resolved map[netip.Addr]string) (*ruleSets, error) {
	if len(denied) == 0 {
		return nil, nil
	}
	s := &ruleSets{mark: rand.Uint32() | 1}
	version := fmt.Sprintf("%08x", s.mark)
	s.denied = &nftables.Set{Table: linkTable, ID: 1, Name: "denied-" + version, KeyType: nftables.TypeIPAddr, Interval: true}
	s.resolved = &nftables.Set{Table: linkTable, ID: 2, Name: resolvedPrefix + version, KeyType: nftables.TypeIPAddr}
	var bounds []nftables.SetElement
	for _, part := range denied {
		bounds = append(bounds, nftables.SetElement{Key: big32(uint32(part.first))})
		if part.end < 1<<32 {
			bounds = append(bounds, nftables.SetElement{Key: big32(uint32(part.end)), IntervalEnd: true})
		}
	}
	f.AddTable(linkTable)
	if err := errors.Join(f.AddSet(s.denied, nil), f.AddSet(s.resolved, nil), f.add(s.denied, bounds), f.writeResolved(s, nil, resolved)); err != nil {
		return nil, err
	}
	return s, f.commit()
}

// writeRules queues the switch to new sets, and the removal of the old ones.
func (f *firewall) writeRules(s *ruleSets, old []*nftables.Set) {
	f.FlushChain(rulesChain)
	for _, set := range old {
		f.DelSet(set)
	}
	if s == nil {
		return
	}
	// The nft program aborts when it lists a set look-up of flowPeer in the library's
	// encoding. So the peer is copied to the packet's mark, which ends with the namespace.
	peer := clause{&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}}
	f.chain(rulesChain,
		flowPeer.then(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true}),
		rule(peer.notIn(s.denied), back),
		// A marked flow goes on when newer answers push its address out of the set.
		rule(flowMark.is(native32(s.mark)...), back),
		rule(peer.in(s.resolved), clause{
			&expr.Immediate{Register: 1, Data: native32(s.mark)},
			&expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true},
		}, back),
		refuse)
}

// maxComment is the limit of the nft program.
const maxComment = 128

// writeResolved queues what turns one content of the resolved set into another.
func (f *firewall) writeResolved(s *ruleSets, from, to map[netip.Addr]string) error {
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
	return errors.Join(f.remove(s.resolved, gone), f.add(s.resolved, added))
}

// readSets returns the sets that an earlier process left, and the answers in them.
func (f *firewall) readSets() (sets []*nftables.Set, resolved map[string][]netip.Addr, err error) {
	if sets, err = f.GetSets(linkTable); err != nil {
		return nil, nil, err
	}
	resolved = map[string][]netip.Addr{}
	for _, set := range sets {
		if !strings.HasPrefix(set.Name, resolvedPrefix) {
			continue
		}
		elements, err := f.GetSetElements(set)
		if err != nil {
			return nil, nil, err
		}
		for _, e := range elements {
			if a, ok := netip.AddrFromSlice(e.Key); ok {
				resolved[e.Comment] = append(resolved[e.Comment], a)
			}
		}
	}
	return sets, resolved, nil
}
