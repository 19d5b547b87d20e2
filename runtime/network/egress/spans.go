package egress

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
)

// span is the IPv4 addresses from first up to, but not including, end.
type span struct{ first, end uint64 }

// spans is a set of IPv4 addresses. Its parts ascend, and neither overlap nor touch.
type spans []span

var everything = spans{{0, 1 << 32}}

func number(a netip.Addr) uint64 { return uint64(binary.BigEndian.Uint32(a.AsSlice())) }

// spansOf unites the IPv4 prefixes among the given ones.
func spansOf(prefixes ...netip.Prefix) spans {
	var parts, united spans
	for _, p := range prefixes {
		if p.Addr().Is4() {
			first := number(p.Masked().Addr())
			parts = append(parts, span{first, first + 1<<(32-p.Bits())})
		}
	}
	slices.SortFunc(parts, func(a, b span) int { return cmp.Compare(a.first, b.first) })
	for _, part := range parts {
		if last := len(united) - 1; last >= 0 && part.first <= united[last].end {
			united[last].end = max(united[last].end, part.end)
		} else {
			united = append(united, part)
		}
	}
	return united
}

func (s spans) without(holes spans) (rest spans) {
	for _, part := range s {
		for len(holes) > 0 && holes[0].first < part.end {
			if holes[0].first > part.first {
				rest = append(rest, span{part.first, holes[0].first})
			}
			part.first = max(part.first, holes[0].end)
			if holes[0].end > part.end {
				break // it may cover the next part too
			}
			holes = holes[1:]
		}
		if part.first < part.end {
			rest = append(rest, part)
		}
	}
	return rest
}

func (s spans) has(a netip.Addr) bool {
	n := number(a)
	i, _ := slices.BinarySearchFunc(s, n+1, func(part span, end uint64) int { return cmp.Compare(part.end, end) })
	return i < len(s) && s[i].first <= n
}

// parsePrefix takes an address or a CIDR block, of either family.
func parsePrefix(text string) (netip.Prefix, bool) {
	p, err := netip.ParsePrefix(text)
	if a, notAddr := netip.ParseAddr(text); notAddr == nil && a.Zone() == "" {
		p, err = a.Prefix(a.BitLen())
	}
	if err == nil && p.Addr().Is4In6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p.Masked(), err == nil
}

func mustPrefixes(texts ...string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	return prefixes
}

// addressOf returns an IPv4 address, or 0.0.0.0 for anything else.
func addressOf(ip net.IP) netip.Addr {
	if a, ok := netip.AddrFromSlice(ip.To4()); ok {
		return a
	}
	return netip.IPv4Unspecified()
}
