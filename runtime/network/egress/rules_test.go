package egress

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRulesCheck(t *testing.T) {
	good := []string{"198.51.100.1", "198.51.100.7/24", "2001:db8::1", "::/0", "a.test", "A.Test.", "*.a.test", "*", "_x.3m.xn--p1ai", "mirror"}
	require.NoError(t, Rules{Allow: good, Deny: good[:4]}.Check())
	for _, bad := range []string{
		"", ".", " a.test", "a.test\n", "a..test", "https://a.test", "a.test:443", "a.test/x", "a.*.test", "*a.test", "bücher.test", "\u212a.test",
		"198.51.100.256", "198.51.100", "198.51.100.1/33", "fe80::1%eth0", strings.Repeat("x", 64) + ".test", strings.Repeat("x.", 125) + "test",
	} {
		require.ErrorContains(t, Rules{Allow: []string{bad}, Deny: noInternet}.Check(), "allowOut: ", "%q", bad)
	}
	require.ErrorContains(t, Rules{Deny: []string{"a.test"}}.Check(), `denyOut: "a.test"`)
	require.ErrorContains(t, Rules{Allow: []string{"a.test"}}.Check(), "ALL_TRAFFIC")
	require.ErrorContains(t, Rules{Deny: slices.Repeat(noInternet, MaxRules+1)}.Check(), "at most 4096")
}

func TestWhichNamesResolve(t *testing.T) {
	for _, c := range []struct {
		rules Rules
		want  bool
	}{
		{Rules{}, true},
		{Rules{Deny: []string{"8.8.8.8", "::/0"}}, true},
		{Rules{Deny: noInternet}, false},
		{Rules{Deny: []string{"::ffff:0:0/96"}}, false},
		{Rules{Deny: []string{"0.0.0.0/1", "128.0.0.0/2", "192.0.0.0/3"}}, false},
		{Rules{Deny: noInternet, Allow: []string{siteA}}, false},
		{Rules{Deny: noInternet, Allow: noInternet}, true},
		{Rules{Deny: noInternet, Allow: []string{"8.8.8.8"}}, true},
		{Rules{Deny: noInternet, Allow: []string{"*"}}, true},
		{Rules{Deny: noInternet, Allow: []string{"*.test"}}, true},
		{Rules{Deny: noInternet, Allow: []string{"a.test"}}, false},
		{Rules{Deny: noInternet, Allow: []string{"*.www.a.test"}}, false},
	} {
		require.Equal(t, c.want, must(c.rules.compile()).resolves("www.a.test."), "%+v", c.rules)
	}
}

func TestOptionsCheck(t *testing.T) {
	require.NoError(t, Options{Open: []string{"10.0.0.0/8", "10.0.0.5:80", "10.0.0.0/24:1-65535"}, Resolvers: []string{"::1", "[::1]:54", "10.0.0.2"}}.Check())
	for _, bad := range []string{"mirror.test", "10.0.0.5:0", "10.0.0.5:", "10.0.0.5:9-8", "10.0.0.5:65536", "fd00::/8", "::1", "127.0.0.1:80", "169.254.7.7"} {
		require.ErrorContains(t, Options{Open: []string{bad}}.Check(), `network.open: "`+bad)
	}
	require.ErrorContains(t, Options{Closed: []string{"x"}}.Check(), "network.closed")
	require.ErrorContains(t, Options{Resolvers: []string{"dns.test"}}.Check(), "network.resolvers")
	require.ErrorContains(t, Options{MaxConnections: -1}.Check(), "network.max_connections")
}

func TestSpansAgreeWithPrefixes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	at := func(last int) netip.Addr { return netip.AddrFrom4([4]byte{255, 255, 255, byte(last)}) }
	some := func() (prefixes []netip.Prefix) {
		for range random.IntN(12) {
			prefixes = append(prefixes, netip.PrefixFrom(at(random.IntN(256)), 25+random.IntN(8)))
		}
		return prefixes
	}
	for range 500 {
		deny, allow := some(), some()
		s := spansOf(deny...).without(spansOf(allow...))
		for last := range 256 {
			covers := func(p netip.Prefix) bool { return p.Contains(at(last)) }
			if s.has(at(last)) != (slices.ContainsFunc(deny, covers) && !slices.ContainsFunc(allow, covers)) {
				t.Fatalf("%v without %v is wrong at %v", deny, allow, at(last))
			}
		}
		for i := 1; i < len(s); i++ {
			require.Less(t, s[i-1].end, s[i].first)
		}
	}
}
