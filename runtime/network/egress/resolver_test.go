package egress

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"

	"aenv/runtime/network/addr"
)

// unique returns a label that no earlier run of a test has asked for.
func unique() string { return strings.ToLower(rand.Text()) }

func TestResolver(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	require.Equal(t, siteA, g.lookUp("A.Test"))
	require.Equal(t, "NXDOMAIN", g.lookUp("missing.test"))

	require.True(t, g.ask("udp4", question("x.many.test")).Truncated)
	require.Len(t, g.ask("tcp4", question("x.many.test")).Answer, 250)

	reply := g.ask("udp4", new(dns.Msg).SetQuestion("a.test.", dns.TypeAAAA))
	require.Equal(t, dns.RcodeSuccess, reply.Rcode)
	require.Empty(t, reply.Answer)
	require.Equal(t, dns.RcodeNotImplemented, g.ask("tcp4", new(dns.Msg).SetAxfr("test.")).Rcode)
	require.Equal(t, dns.RcodeFormatError, g.ask("udp4", new(dns.Msg)).Rcode)

	garbler := listenUDP(t, g.ns, ":0")
	for _, garbage := range []string{"", "x", strings.Repeat("\xc0", 1400)} {
		send(garbler, addr.GatewayIP+":53", garbage)
	}
	require.Equal(t, siteA, g.lookUp("a.test"))
}

func TestConfiguredResolvers(t *testing.T) {
	needRoot(t)
	dead := "127.0.0.1:1"
	require.Equal(t, "SERVFAIL", open(t, Options{Resolvers: []string{dead}}).guest(t, Rules{}).lookUp("a.test"))
	require.Equal(t, siteA, open(t, Options{Resolvers: []string{dead, hostResolver}}).guest(t, Rules{}).lookUp("a.test"))
}

func TestDNSIsNoWayOut(t *testing.T) {
	secret := unique()
	g := open(t, Options{}).guest(t, Rules{Deny: noInternet})
	require.Equal(t, "NXDOMAIN", g.lookUp("a.test"))
	g.set(Rules{Deny: noInternet, Allow: []string{siteA, "*.site." + secret}})
	for _, name := range []string{"other." + secret, "site." + secret, "xsite." + secret, `x\.site.` + secret} {
		require.Equal(t, "NXDOMAIN", g.lookUp(name))
		require.Equal(t, dns.RcodeNameError, g.ask("tcp4", new(dns.Msg).SetQuestion(name+".", dns.TypeTXT)).Rcode)
	}
	smuggler := question("WWW.site." + secret)
	smuggler.Extra = []dns.RR{must(dns.NewRR("x. TXT smuggled"))}
	g.ask("udp4", smuggler)

	asked := zone.queries(secret + ".")
	require.Len(t, asked, 1)
	require.Equal(t, "www.site."+secret+".", asked[0].Question[0].Name)
	require.NotContains(t, asked[0].String(), "smuggled")
}

func TestDomainRules(t *testing.T) {
	r := open(t, Options{})
	rules := Rules{Deny: noInternet, Allow: []string{"a.test", "Alias.Test."}}
	g, other := r.guest(t, rules), r.guest(t, rules)
	g.isRefused(siteA)
	require.Equal(t, siteA, g.lookUp("a.test"))
	require.Equal(t, siteC, g.lookUp("alias.test"))
	require.Equal(t, "NXDOMAIN", g.lookUp("b.test"))
	g.reaches(siteA, siteC)
	require.Equal(t, icmpEchoReply, g.ping(siteA))
	g.isRefused(siteB)
	other.isRefused(siteA)

	kept, cut := g.connect(siteA), g.connect(siteC)
	g.set(Rules{Deny: noInternet, Allow: []string{"a.test"}})
	_, err := echo(kept)
	require.NoError(t, err)
	_, err = echo(cut)
	require.Error(t, err)
	g.isRefused(siteC)
}

func TestAnAnswerFromBeforeTheRulesCounts(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	require.Equal(t, siteA, g.lookUp("a.test"))
	require.Equal(t, siteB, g.lookUp("b.test"))
	require.Empty(t, g.link.Rules().Resolved)
	conn := g.connect(siteA)
	g.set(Rules{Deny: noInternet, Allow: []string{"a.test"}})
	_, err := echo(conn)
	require.NoError(t, err)
	g.reaches(siteA)
	g.isRefused(siteB)
}

func TestAnswersAreBounded(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{Deny: noInternet, Allow: []string{"*.test"}})
	g.lookUp("a.test")
	conn := g.connect(siteA)

	label := strings.Repeat("x", 61) + "."
	for round, name := range []string{label + label + label + label + "test.", label + label[1:] + "test."} {
		var addresses []netip.Addr
		for i := range 2 * maxAnswers {
			addresses = append(addresses, netip.AddrFrom4([4]byte{10, byte(round), byte(i >> 8), byte(i)}))
		}
		require.NoError(t, g.link.learn(name, addresses))
		require.Len(t, must(g.link.firewall.GetSetElements(g.link.sets.resolved)), maxAnswers)
	}
	_, resolved, err := g.link.firewall.readSets()
	require.NoError(t, err)
	require.Len(t, resolved[label+label[1:]+"test"], maxAnswers)
	g.isRefused(siteA)
	_, err = echo(conn)
	require.NoError(t, err, "a connection outlasts the answer that allowed it")
	g.lookUp("a.test")
	g.reaches(siteA)
}

func TestQueriesAreBounded(t *testing.T) {
	r := open(t, Options{})
	g, other := r.guest(t, Rules{}), r.guest(t, Rules{})
	suffix, client := unique()+".slow.test.", listenUDP(t, g.ns, ":0")
	zone.stall.Lock()
	started := time.Now()
	for i := range 2 * maxQueries {
		send(client, addr.GatewayIP+":53", string(must(question(fmt.Sprint(i, ".", suffix)).Pack())))
	}
	await(t, "the first queries", func() bool { return len(zone.queries(suffix)) >= maxQueries })
	found := other.lookUp("a.test")
	time.Sleep(silence)
	inFlight, timedOut := len(zone.queries(suffix)), time.Since(started) >= serverTimeout
	zone.stall.Unlock()
	require.Equal(t, siteA, found)
	if !timedOut { // which makes room, on a very slow machine
		require.Equal(t, maxQueries, inFlight)
	}
	await(t, "the queries that waited", func() bool { return len(zone.queries(suffix)) == 2*maxQueries })

	exchange := func() error {
		conn, err := dialFrom(g.ns, "tcp4", addr.GatewayIP+":53", patience)
		if err == nil {
			t.Cleanup(func() { conn.Close() })
			_, _, err = (&dns.Client{Timeout: patience}).ExchangeWithConn(question("a.test"), &dns.Conn{Conn: conn})
		}
		return err
	}
	for range maxDNSStreams {
		require.NoError(t, exchange())
	}
	var reset *net.OpError
	require.ErrorAs(t, exchange(), &reset)
	require.False(t, reset.Timeout())
}
