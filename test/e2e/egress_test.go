package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"aenv/runtime/network"
	"aenv/runtime/network/egress"
	"aenv/server/api"
)

// The node's address and those of its neighbour. The public ones are set aside for documentation.
const (
	nodeAddress             = "192.0.2.1"
	siteA, siteB            = "192.0.2.2", "192.0.2.3"
	openedSite, privateSite = "10.77.0.1", "10.77.0.2"
)

// newInternet gives the tests' namespace a neighbour that has the addresses of all
// sites, and leads nowhere. Only one can exist at a time.
func newInternet(t *testing.T) *network.Namespace {
	t.Helper()
	needGuests(t)
	needNoWayOut(t)
	ns, err := network.New()
	require.NoError(t, err)
	t.Cleanup(func() { ns.Close() })
	home, err := os.Open("/proc/thread-self/ns/net")
	require.NoError(t, err)
	defer home.Close()
	require.NoError(t, ns.Do(func() error {
		err := netlink.LinkAdd(&netlink.Veth{
			LinkAttrs: netlink.LinkAttrs{Name: "eth0", Index: 1 << 20}, PeerName: "internet", PeerNamespace: netlink.NsFd(home.Fd()),
		})
		if err != nil {
			return err
		}
		return bringUp("eth0", siteA+"/24", siteB+"/24", openedSite+"/24", privateSite+"/24")
	}))
	t.Cleanup(func() {
		require.NoError(t, netlink.LinkDel(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "internet"}}))
	})
	require.NoError(t, bringUp("internet", nodeAddress+"/24", "10.77.0.254/24"))
	return ns
}

func needNoWayOut(t *testing.T) {
	t.Helper()
	routes, err := netlink.RouteList(nil, netlink.FAMILY_V4)
	require.NoError(t, err)
	for _, route := range routes {
		if route.Gw != nil {
			t.Skip("SKIPPED: it needs a network namespace with no way out, which `make test` makes")
		}
	}
}

func bringUp(name string, addresses ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	for _, text := range addresses {
		address, err := netlink.ParseAddr(text)
		if err != nil {
			return err
		}
		if err := netlink.AddrAdd(link, address); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(link)
}

// serveHTTP listens in a namespace, or on the node if that is nil, and returns the address.
func serveHTTP(t *testing.T, ns *network.Namespace, address string, handler http.HandlerFunc) string {
	t.Helper()
	var listener net.Listener
	listen := func() (err error) { listener, err = net.Listen("tcp4", address); return err }
	if ns == nil {
		require.NoError(t, listen())
	} else {
		require.NoError(t, ns.Do(listen))
	}
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return listener.Addr().String()
}

// serveNames runs a resolver on the node's loopback, and returns its address.
func serveNames(t *testing.T, names map[string]string) string {
	t.Helper()
	conn, err := net.ListenPacket("udp4", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	server := &dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, q := new(dns.Msg).SetReply(query), query.Question[0]
		if address, ok := names[strings.TrimSuffix(q.Name, ".")]; ok {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 60}, A: net.ParseIP(address)}}
		} else {
			reply.Rcode = dns.RcodeNameError
		}
		_ = w.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()
	return conn.LocalAddr().String()
}

// What a guest's attempt to connect comes to.
const connected, refused, unknownName = "connected", "Connection refused", "Name or service not known"

// dials checks the outcome for each HOST or HOST:PORT.
func (b *box) dials(want map[string]string) {
	b.t.Helper()
	var script strings.Builder
	for target := range want {
		host, port, _ := strings.Cut(target+":80", ":")
		port, _, _ = strings.Cut(port, ":")
		fmt.Fprintf(&script, "printf '%s '; { : <>/dev/tcp/%s/%s && echo %s; } 2>&1; echo ';'\n", target, host, port, connected)
	}
	reports := strings.Split(strings.TrimSuffix(b.run(script.String()), ";"), ";")
	require.Len(b.t, reports, len(want))
	for _, report := range reports {
		target, outcome, _ := strings.Cut(strings.TrimSpace(report), " ")
		require.Contains(b.t, want, target)
		require.Contains(b.t, outcome, want[target], target)
	}
}

func (b *box) setEgress(rules api.Egress) {
	b.t.Helper()
	require.NoError(b.t, b.node.SetNetwork(b.t.Context(), b.SandboxID, api.UpdateNetwork{Egress: rules}))
}

// transitAddress is where the host sends a sandbox's packets.
func (b *box) transitAddress() string {
	b.t.Helper()
	vmms := b.vmms()
	require.Len(b.t, vmms, 1)
	ns, err := network.Of(vmms[0])
	require.NoError(b.t, err)
	defer ns.Close()
	var uplink netlink.Link
	require.NoError(b.t, ns.Do(func() (err error) { uplink, err = netlink.LinkByName("uplink"); return err }))
	routes, err := netlink.RouteList(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Index: uplink.Attrs().ParentIndex}}, netlink.FAMILY_V4)
	require.NoError(b.t, err)
	require.Len(b.t, routes, 1)
	return routes[0].Dst.IP.String()
}

func TestEgress(t *testing.T) {
	internet := newInternet(t)
	var streams, ticks atomic.Int64
	site := func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/stream":
			_ = http.NewResponseController(w).Flush()
			streams.Add(1)
			<-r.Context().Done()
		case "/tick":
			ticks.Add(1)
			time.Sleep(200 * time.Millisecond)
		}
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(w, host)
	}
	serveHTTP(t, internet, ":80", site)
	trainer, service := serveHTTP(t, nil, nodeAddress+":0", site), serveHTTP(t, nil, nodeAddress+":0", site)
	resolver := serveNames(t, map[string]string{"www.a.test": siteA, "b.test": siteB})
	config := fmt.Sprintf("[network]\nopen = [%q, %q]\nresolvers = [%q]\n", openedSite, trainer, resolver)
	n := newNode(t, config, "AENV_REPO="+sharedNode(t).repo(), "AENV_LISTEN=0.0.0.0:8123")
	const nodeAPI = nodeAddress + ":8123"
	for _, guarded := range []string{nodeAPI, service, privateSite + ":80"} {
		conn, err := net.Dial("tcp", guarded)
		require.NoError(t, err, "what guests must not reach is there")
		conn.Close()
	}

	t.Log("by default a guest has the internet and what the operator has opened")
	free := n.create(t, "base")
	require.Equal(t, nodeAddress, free.run("curl -sS http://www.a.test/"))
	closed := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, AllowInternetAccess: new(false)})
	free.dials(map[string]string{
		"b.test": connected, "missing.test": unknownName, openedSite: connected, trainer: connected,
		privateSite: refused, service: refused, nodeAPI: refused, closed.transitAddress() + ":49983": refused,
	})

	t.Log("without internet access it has nothing, until the rules are cleared")
	closed.dials(map[string]string{"www.a.test": unknownName, siteA: refused, openedSite: refused, trainer: refused})
	closed.setEgress(api.Egress{})
	closed.dials(map[string]string{"www.a.test": connected})
	require.NoError(t, n.Delete(t.Context(), closed.SandboxID))

	t.Log("a change cuts a running download")
	free.run("setsid bash -c 'curl -s http://b.test/stream; echo $? >/tmp/status' </dev/null &>/dev/null &")
	await(t, "the download to start", func() bool { return streams.Load() == 1 })
	rules := api.Egress{AllowOut: []string{"*.a.test", nodeAddress}, DenyOut: []string{egress.AllTraffic}}
	free.setEgress(rules)
	require.Equal(t, "56", free.run("until [ -s /tmp/status ]; do sleep 0.1; done; cat /tmp/status"), "curl's code for a reset")
	// Site A is dialled by its address, as by a program that has cached the answer.
	confined := map[string]string{siteA: connected, trainer: connected, "b.test": unknownName, siteB: refused, service: refused}
	free.dials(confined)
	require.NoError(t, n.Delete(t.Context(), free.SandboxID))

	t.Log("a domain rule opens the addresses of its answers, and a Host header opens none")
	b := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, Network: &api.Network{Egress: rules}})
	b.dials(map[string]string{siteA: refused})
	require.Equal(t, nodeAddress+" 7", b.run("curl -sS http://www.a.test/; curl -s -H 'Host: www.a.test' http://"+siteB+"/; echo ' '$?"))

	t.Log("the rules and the answers survive a pause and a fork")
	b.pause()
	b.resume()
	b.dials(confined)
	child := b.fork(1)[0]
	child.dials(confined)
	require.NoError(t, n.Delete(t.Context(), child.SandboxID))

	t.Log("traffic flows while the node is dead, and the next one takes over")
	b.run("setsid curl -s 'http://" + siteA + "/tick?[1-3000]' </dev/null &>/dev/null &")
	n.process.Kill()
	seen := ticks.Load()
	await(t, "requests without a node", func() bool { return ticks.Load() > seen+2 })
	n.start(t)
	b.dials(confined)
	b.dials(map[string]string{"www.a.test": connected})
	b.setEgress(api.Egress{DenyOut: []string{siteA}})
	b.dials(map[string]string{"www.a.test": refused, "b.test": connected})
}
