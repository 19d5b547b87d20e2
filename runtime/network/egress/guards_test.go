package egress

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

// widest would open everything, if a sandbox's rules could.
var widest = Rules{Allow: []string{AllTraffic, "10.0.0.0/8", hostPublic, linkLocal, "*"}, Deny: []string{"192.0.2.1"}}

// requireServed shows that a guard, and not a missing server, is what refuses a guest.
func requireServed(t *testing.T, targets ...string) {
	t.Helper()
	for _, target := range targets {
		conn, err := net.DialTimeout("tcp4", withPort(target), patience)
		require.NoError(t, err)
		_, err = echo(conn)
		conn.Close()
		require.NoError(t, err)
	}
}

func (g *guest) serve() {
	inside(g.ns, func() {
		for _, socket := range serveEcho(addr.GuestIP) {
			g.t.Cleanup(func() { socket.Close() })
		}
	})
}

func (g *guest) answersTheNode() {
	g.t.Helper()
	g.serve()
	conn, err := g.link.Namespace().Dial(g.t.Context(), must(strconv.Atoi(echoPort[1:])))
	require.NoError(g.t, err)
	defer conn.Close()
	seen, err := echo(conn)
	require.NoError(g.t, err)
	require.Equal(g.t, addr.GatewayIP, seen)
}

func TestTheVMMItselfSendsNothing(t *testing.T) {
	ns := open(t, Options{}).guest(t, widest).link.Namespace()
	sendAs := func(user int) error {
		return ns.Do(func() error {
			check(unix.Setfsuid(user))
			conn, err := net.Dial("udp4", withPort(siteA))
			check(unix.Setfsuid(0))
			if err == nil {
				defer conn.Close()
				_, err = conn.Write([]byte("hello"))
			}
			return err
		})
	}
	require.NoError(t, sendAs(0))
	require.ErrorIs(t, sendAs(must(ns.User())), unix.EPERM)
}

func TestGuardedAddresses(t *testing.T) {
	g := open(t, Options{Closed: []string{siteB}}).guest(t, widest)
	guarded := append([]string{hostPublic, hostPrivate, linkLocal, siteB}, privateSites...)
	requireServed(t, guarded...)
	g.reaches(siteA)
	g.isRefused(guarded...)
	require.Equal(t, icmpUnreachable, g.ping(hostPublic))
	_, err := try(g.ns, "tcp4", addr.GatewayIP+echoPort)
	require.ErrorIs(t, err, unix.ECONNREFUSED, "the gateway is not the host")
}

func TestADNSAnswerOpensNoGuard(t *testing.T) {
	g := open(t, Options{Open: []string{"10.2.0.0/16"}}).guest(t, Rules{Deny: noInternet, Allow: []string{"*.site.test"}})
	require.Equal(t, "NOERROR", g.lookUp("10.1.0.1.site.test"))
	require.Equal(t, "NOERROR", g.lookUp(linkLocal+".site.test"))
	require.Equal(t, hostPublic, g.lookUp(hostPublic+".site.test"))
	require.Equal(t, "10.2.0.1", g.lookUp("10.2.0.1.site.test"))
	require.NoError(t, g.link.learn("x.site.test.", []netip.Addr{netip.MustParseAddr("10.1.0.1")}))
	g.isRefused("10.1.0.1", linkLocal, hostPublic)
	g.reaches("10.2.0.1")
}

func TestOpenedRanges(t *testing.T) {
	g := open(t, Options{Open: []string{"10.0.0.0/15", "10.2.0.1" + otherPort, hostPrivate + ":6990-7000", "169.0.0.0/8"}}).guest(t, Rules{})
	g.reaches("10.1.0.1", "10.1.0.1"+otherPort, "10.2.0.1"+otherPort, hostPrivate)
	requireServed(t, hostPrivate+otherPort)
	g.isRefused("10.2.0.1", hostPrivate+otherPort, hostPublic, linkLocal)

	g.set(Rules{Deny: noInternet})
	g.isRefused("10.1.0.1", hostPrivate)
	g.set(Rules{Deny: noInternet, Allow: []string{hostPrivate}})
	g.reaches(hostPrivate)
}

// otherFirewall makes a table such as Docker's, until the test ends.
func otherFirewall(t *testing.T, write func(*firewall, *nftables.Table)) {
	table := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "filter"}
	check(withFirewall(func(f *firewall) error { f.AddTable(table); write(f, table); return f.commit() }))
	t.Cleanup(func() { check(withFirewall(func(f *firewall) error { f.DelTable(table); return f.commit() })) })
}

func TestAPublishedPortIsTheNodes(t *testing.T) {
	needRoot(t)
	otherFirewall(t, func(f *firewall, table *nftables.Table) {
		f.chain(&nftables.Chain{Table: table, Name: "publish", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest},
			rule(fromUplink, ipTarget.is(net.ParseIP(hostPublic).To4()...), clause{
				&expr.Immediate{Register: 1, Data: net.ParseIP("172.31.0.1").To4()},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
			}))
	})
	g := open(t, Options{Open: []string{hostPublic + otherPort}}).guest(t, widest)
	seen, err := try(g.ns, "tcp4", hostPublic+otherPort)
	require.NoError(t, err)
	require.Equal(t, hostPublic, seen, "the container answered, from behind the host")
	g.isRefused(hostPublic)
}

func TestGuestsAreApart(t *testing.T) {
	r := open(t, Options{Open: []string{AllTraffic, AllTraffic + ":1-65535"}})
	g, target := r.guest(t, widest), r.guest(t, widest)
	target.answersTheNode()
	g.reaches(siteA)
	s := target.link.uplink.slot
	g.isRefused(s.address().String(), s.serviceAddress().String())

	// The host refuses it too.
	check(g.link.change(func(f *firewall) error {
		f.FlushChain(&nftables.Chain{Table: linkTable, Name: "guards"})
		return nil
	}))
	g.isRefused(s.address().String(), s.serviceAddress().String())
}

func TestASourceCannotBeForged(t *testing.T) {
	r := open(t, Options{})
	g := r.guest(t, Rules{})
	server, own := listenUDP(t, internet, siteA+":0"), must(net.ListenPacket("udp4", hostPublic+":0"))
	defer own.Close()
	for _, source := range []string{siteB, g.link.uplink.slot.address().String(), g.link.uplink.slot.serviceAddress().String()} {
		inside(g.ns, func() { bringUp(network.Tap, source+"/32") })
		forger := listenUDP(t, g.ns, source+":0")
		send(forger, server.LocalAddr().String(), "forged")
		send(forger, own.LocalAddr().String(), "forged")
	}
	send(listenUDP(t, g.ns, addr.GuestIP+":0"), server.LocalAddr().String(), "honest")
	requireNext(t, server, "honest")
	requireSilence(t, own)
}

func TestOnlyPlainPacketsLeave(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	server, client := listenUDP(t, internet, siteA+":0"), listenUDP(t, g.ns, ":0")
	for _, c := range [][2]string{{"\x01\x01\x01\x01", "with options"}, {"", "plain"}} {
		check(must(client.(*net.UDPConn).SyscallConn()).Control(func(fd uintptr) {
			check(unix.SetsockoptString(int(fd), unix.IPPROTO_IP, unix.IP_OPTIONS, c[0]))
		}))
		send(client, server.LocalAddr().String(), c[1])
	}
	requireNext(t, server, "plain")

	var far net.PacketConn
	inside(internet, func() { far = must(net.ListenPacket("ip4:253", siteA)) })
	defer far.Close()
	must(must(dialFrom(g.ns, "ip4:253", siteA, patience)).Write([]byte("from the guest")))
	requireSilence(t, far)
	must(must(net.Dial("ip4:253", siteA)).Write([]byte("from the host")))
	requireNext(t, far, "from the host")
}

func TestNothingComesIn(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	inner, outer := listenUDP(t, g.ns, ":9000"), listenUDP(t, internet, siteA+":0")
	own := must(net.ListenPacket("udp4", hostPublic+":0"))
	defer own.Close()
	// Even a host that routes the sandbox's inner addresses to it gets nowhere.
	check(netlink.RouteAdd(&netlink.Route{
		LinkIndex: g.link.uplink.index, Dst: must(netlink.ParseIPNet("169.254.0.20/30")), Gw: g.link.uplink.slot.address().AsSlice(),
	}))
	query := string(must(question("inbound.test").Pack()))
	inside(internet, func() { // its own tap has the same addresses
		check(netlink.AddrDel(must(netlink.LinkByName(network.Tap)), must(netlink.ParseAddr(addr.GatewayIP+"/30"))))
	})
	defer inside(internet, func() {
		check(netlink.AddrAdd(must(netlink.LinkByName(network.Tap)), must(netlink.ParseAddr(addr.GatewayIP+"/30"))))
	})
	for _, from := range []net.PacketConn{outer, own} {
		for _, to := range []string{hostPublic, g.link.uplink.slot.address().String(), addr.GuestIP} {
			send(from, to+":9000", "unasked")
		}
		send(from, addr.GatewayIP+":53", query)
	}
	requireSilence(t, inner)
	require.Empty(t, zone.queries("inbound.test."))

	send(inner, outer.LocalAddr().String(), "question")
	send(outer, requireNext(t, outer, "question").String(), "answer")
	requireNext(t, inner, "answer")
}

func TestTheHostRoutesForNobodyElse(t *testing.T) {
	needRoot(t)
	lan := newNeighbour("lan0", "10.9.0.1", "10.9.0.2")
	defer lan.Close()
	defer func() { check(netlink.LinkDel(must(netlink.LinkByName("lan0")))) }()
	await(t, "the neighbour", func() bool { _, err := try(lan, "tcp4", hostPublic+echoPort); return err == nil })
	client, server := listenUDP(t, lan, ":0"), listenUDP(t, internet, siteA+":0")

	r := open(t, Options{})
	send(client, server.LocalAddr().String(), "fenced")
	requireSilence(t, server)
	require.NoError(t, r.close())

	// A host that was a router stays one, during and after.
	check(setSysctl(forwarding, "1"))
	defer func() { check(setSysctl(forwarding, "0")) }()
	r = open(t, Options{})
	send(client, server.LocalAddr().String(), "routed")
	requireNext(t, server, "routed")
	require.NoError(t, r.close())
	require.Equal(t, "1\n", string(must(os.ReadFile("/proc/sys/net/"+forwarding))))
}

// Nothing is sent to these. TestGuardedAddresses shows that what is closed is refused.
func TestMetadataServicesStayClosed(t *testing.T) {
	closed := must(Options{Open: []string{AllTraffic}}.compile()).closed
	for _, a := range []string{"169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "0.0.0.1", "127.0.0.1", "224.0.0.1", "255.255.255.255"} {
		require.True(t, closed.has(netip.MustParseAddr(a)), a)
	}
	require.False(t, closed.has(netip.MustParseAddr(siteA)))
}
