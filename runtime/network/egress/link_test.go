package egress

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (g *guest) ping(target string) (icmpType byte) {
	g.t.Helper()
	var conn net.PacketConn
	inside(g.ns, func() { conn = must(net.ListenPacket("ip4:icmp", "0.0.0.0")) })
	defer conn.Close()
	must(conn.WriteTo([]byte{8, 0, 0xf7, 0xfd, 0, 1, 0, 1}, &net.IPAddr{IP: net.ParseIP(target)}))
	reply, _ := receive(conn, patience)
	require.NotEmpty(g.t, reply)
	return reply[0]
}

const icmpEchoReply, icmpUnreachable = byte(0), byte(3)

func TestNAT(t *testing.T) {
	r := open(t, Options{})
	for _, g := range []*guest{r.guest(t, Rules{}), r.guest(t, Rules{})} {
		for _, kind := range []string{"tcp4", "udp4"} {
			seen, err := try(g.ns, kind, siteA+echoPort)
			require.NoError(t, err)
			require.Equal(t, hostPublic, seen)
		}
		require.Equal(t, icmpEchoReply, g.ping(siteA))
	}
}

func TestBulkDataCrossesANarrowHost(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	eth0 := must(netlink.LinkByName("eth0"))
	require.NoError(t, netlink.LinkSetMTU(eth0, 1300))
	defer func() { check(netlink.LinkSetMTU(eth0, 1500)) }()
	var listener net.Listener
	inside(internet, func() { listener = must(net.Listen("tcp4", siteA+":0")) })
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}
	}()
	conn := must(dialFrom(g.ns, "tcp4", listener.Addr().String(), patience))
	defer conn.Close()
	sent, got := make([]byte, 4<<20), make([]byte, 4<<20)
	must(rand.Read(sent))
	go func() { _, _ = conn.Write(sent) }()
	check(conn.SetDeadline(time.Now().Add(patience)))
	_, err := io.ReadFull(conn, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(sent, got))
}

func TestAddressRules(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{Deny: noInternet})
	g.isRefused(siteA, siteB, siteC)
	require.Equal(t, icmpUnreachable, g.ping(siteA))

	g.set(Rules{Deny: noInternet, Allow: []string{siteA, "198.51.100.128/25"}})
	g.reaches(siteA, siteC)
	g.isRefused(siteB)

	g.set(Rules{Deny: []string{"198.51.100.0/25", "::/0"}, Allow: []string{siteB}})
	g.reaches(siteB, siteC)
	g.isRefused(siteA)

	require.Error(t, g.link.SetRules(Rules{Deny: []string{"a.test"}}))
	g.isRefused(siteA)

	g.set(Rules{})
	g.reaches(siteA, siteB, siteC)
}

func TestTheMostRules(t *testing.T) {
	options := Options{}
	for i := range maxOptionEntries {
		options.Open = append(options.Open, fmt.Sprintf("10.1.0.1:%d", 7000-i))
	}
	rules := Rules{Deny: []string{"198.51.100.0/24"}, Allow: []string{siteB}}
	for i := range MaxRules - 1 { // each pair leaves two ranges, all of them private
		rules.Deny = append(rules.Deny, fmt.Sprintf("172.16.%d.%d/29", i/16, i%16*16))
		rules.Allow = append(rules.Allow, fmt.Sprintf("172.16.%d.%d", i/16, i%16*16+3))
	}
	g := open(t, options).guest(t, rules)
	g.set(rules)
	g.reaches(siteB, "10.1.0.1")
	g.isRefused(siteA)
}

func TestAChangeIsAtomic(t *testing.T) {
	either := []Rules{{Deny: noInternet, Allow: []string{siteA}}, {Deny: []string{siteB}}}
	g := open(t, Options{}).guest(t, either[0])
	allowed, forbidden := g.connect(siteA), listenUDP(t, internet, siteB+":0")
	sender, done := listenUDP(t, g.ns, ":0"), make(chan error)
	go func() {
		var err error
		for i := 0; i < 200 && err == nil; i++ {
			err = g.link.SetRules(either[i%2])
		}
		done <- err
	}()
	for changing := true; changing; {
		select {
		case err := <-done:
			require.NoError(t, err)
			changing = false
		default:
		}
		send(sender, forbidden.LocalAddr().String(), "leak")
		_, err := echo(allowed)
		require.NoError(t, err)
	}
	g.set(Rules{})
	require.Empty(t, must(g.link.firewall.GetSets(linkTable)))
	send(sender, forbidden.LocalAddr().String(), "allowed")
	requireNext(t, forbidden, "allowed")
}

func TestAChangeCutsFlows(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	kept, waiting := g.connect(siteA), g.connect(siteB)
	client, server := listenUDP(t, g.ns, ":0"), listenUDP(t, internet, siteB+":0")
	send(client, server.LocalAddr().String(), "out")
	outside := requireNext(t, server, "out").String()
	send(server, outside, "in")
	requireNext(t, client, "in")

	g.set(Rules{Deny: []string{siteB}})
	_, err := waiting.Read(make([]byte, 1))
	require.ErrorIs(t, err, unix.ECONNRESET, "a program that only reads is told too")
	send(server, outside, "in")
	requireSilence(t, client)
	send(client, server.LocalAddr().String(), "out")
	requireSilence(t, server)
	_, err = echo(kept)
	require.NoError(t, err)
}

func TestResume(t *testing.T) {
	r := open(t, Options{})
	g := r.guest(t, Rules{Deny: noInternet, Allow: []string{"*.site.test", "b.test"}})
	require.Equal(t, siteA, g.lookUp(siteA+".site.test"))
	old := g.connect(siteA)

	var stored Rules
	require.NoError(t, json.Unmarshal(must(json.Marshal(g.link.Rules())), &stored))
	require.Equal(t, map[string][]netip.Addr{siteA + ".site.test": {netip.MustParseAddr(siteA)}}, stored.Resolved)
	g.resume(r, stored)
	g.reaches(siteA)
	g.isRefused(siteB)
	require.Equal(t, stored, g.link.Rules())
	_, err := echo(old)
	require.ErrorIs(t, err, unix.ECONNRESET, "a connection from the last run fails at once")

	stored.Allow = []string{"b.test"} // changed while paused
	g.resume(r, stored)
	g.isRefused(siteA)
}

func TestConnectionsAreBounded(t *testing.T) {
	r := open(t, Options{MaxConnections: 8})
	g, other := r.guest(t, Rules{}), r.guest(t, Rules{})
	var held []net.Conn
	for range 8 {
		held = append(held, g.connect(siteA))
	}
	g.isRefused(siteA)
	other.reaches(siteA)
	require.Equal(t, siteA, g.lookUp("a.test"))
	_, err := echo(held[0])
	require.NoError(t, err)

	for _, conn := range held {
		conn.Close()
	}
	await(t, "room for a connection", func() bool { _, err := try(g.ns, "tcp4", siteA+echoPort); return err == nil })
}

func TestOffline(t *testing.T) {
	before := hostState(t)
	g := open(t, Options{Offline: true}).guest(t, Rules{Deny: noInternet, Allow: []string{siteA}})
	g.set(Rules{})
	_, err := try(g.ns, "tcp4", siteA+echoPort)
	require.ErrorIs(t, err, unix.ENETUNREACH)
	g.answersTheNode()
	require.Equal(t, before, hostState(t))
}
