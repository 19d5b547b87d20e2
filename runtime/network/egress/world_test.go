package egress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/network"
	"aenv/runtime/network/addr"
)

// The tests run in a fresh namespace, the host. Its one neighbour, the internet,
// owns every other address that a test sends to, and leads nowhere.
const (
	hostPublic, hostPrivate = "203.0.113.1", "10.0.0.1"
	neighbour               = "203.0.113.2"
	siteA, siteB, siteC     = "198.51.100.1", "198.51.100.2", "198.51.100.130"
	linkLocal               = "169.254.7.7"
	hostResolver            = "127.0.0.53"
	echoPort, otherPort     = ":7000", ":7001"

	// patience bounds every wait, and is no target.
	patience = time.Minute
	// silence is how long a test listens for what must not come.
	silence = 200 * time.Millisecond
)

var (
	privateSites = []string{"10.1.0.1", "10.2.0.1", "100.64.0.1", "172.31.0.1", "192.168.0.1", "198.18.0.1"}
	internet     *network.Namespace
	zone         = &nameServer{}
	noInternet   = []string{AllTraffic}
)

func TestMain(m *testing.M) {
	const marker = "AENV_TEST_EGRESS_HOST"
	if os.Geteuid() != 0 {
		os.Exit(m.Run())
	}
	if os.Getenv(marker) == "" {
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), marker+"=1"), os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
		if err := cmd.Run(); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		return
	}
	dir := must(os.MkdirTemp("", "aenv-egress-"))
	resolvConf = filepath.Join(dir, "resolv.conf")
	check(os.WriteFile(resolvConf, []byte("nameserver "+hostResolver+"\n"), 0o600))
	buildWorld()
	code := m.Run()
	os.RemoveAll(dir)
	os.Exit(code)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func inside(ns *network.Namespace, f func()) { check(ns.Do(func() error { f(); return nil })) }

func bringUp(name string, addresses ...string) {
	link := must(netlink.LinkByName(name))
	for _, a := range addresses {
		check(netlink.AddrAdd(link, must(netlink.ParseAddr(a))))
	}
	check(netlink.LinkSetUp(link))
}

func defaultRoute(via string) { check(netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(via)})) }

// newNeighbour joins a new namespace to the host's device of the given name.
func newNeighbour(name, hostAddress, address string) *network.Namespace {
	ns, home := must(network.New()), must(os.Open("/proc/thread-self/ns/net"))
	defer home.Close()
	inside(ns, func() {
		check(setSysctl(forwarding, "0"))
		check(netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth0", Index: 1000000}, PeerName: name, PeerNamespace: netlink.NsFd(home.Fd())}))
		bringUp("lo")
		bringUp("eth0", address+"/24")
		defaultRoute(hostAddress)
	})
	bringUp(name, hostAddress+"/24")
	return ns
}

func buildWorld() {
	check(setSysctl(forwarding, "0")) // a new namespace inherits it
	bringUp("lo", hostPrivate+"/32")
	internet = newNeighbour("eth0", hostPublic, neighbour)
	defaultRoute(neighbour)
	inside(internet, func() {
		sites := append([]string{siteA, siteB, siteC, linkLocal}, privateSites...)
		for _, site := range sites {
			bringUp("lo", site+"/32")
		}
		serveEcho(sites...)
	})
	serveEcho(hostPublic, hostPrivate)
	zone.serve(hostResolver + ":53")
}

// serveEcho answers each line or datagram with its sender's address, in the calling thread's namespace.
func serveEcho(addresses ...string) (sockets []io.Closer) {
	for _, port := range []string{echoPort, otherPort} {
		listener := must(net.Listen("tcp4", port))
		sockets = append(sockets, listener)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go func() {
					defer conn.Close()
					for lines := bufio.NewScanner(conn); lines.Scan(); {
						fmt.Fprintln(conn, conn.RemoteAddr().(*net.TCPAddr).IP)
					}
				}()
			}
		}()
		for _, a := range addresses {
			conn := must(net.ListenPacket("udp4", a+port))
			sockets = append(sockets, conn)
			go func() {
				buffer := make([]byte, 64)
				for _, from, err := conn.ReadFrom(buffer); err == nil; _, from, err = conn.ReadFrom(buffer) {
					_, _ = conn.WriteTo(fmt.Appendln(nil, from.(*net.UDPAddr).IP), from)
				}
			}()
		}
	}
	return sockets
}

// nameServer knows ADDRESS.ANYTHING for any address, and a few fixed names.
type nameServer struct {
	mu    sync.Mutex
	asked []*dns.Msg
	// stall holds up the answers for *.slow.test while it is locked.
	stall sync.RWMutex
}

func (z *nameServer) serve(at string) {
	for _, server := range []*dns.Server{{PacketConn: must(net.ListenPacket("udp4", at))}, {Listener: must(net.Listen("tcp4", at))}} {
		server.Handler = z
		go func() { _ = server.ActivateAndServe() }()
	}
}

func (z *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	z.mu.Lock()
	z.asked = append(z.asked, query)
	z.mu.Unlock()
	reply, name := new(dns.Msg).SetReply(query), query.Question[0].Name
	add := func(format string, args ...any) {
		reply.Answer = append(reply.Answer, must(dns.NewRR(fmt.Sprintf(format, args...))))
	}
	labels := dns.SplitDomainName(name)
	switch {
	case strings.HasSuffix(name, ".slow.test."):
		z.stall.RLock()
		defer z.stall.RUnlock()
	case name == "a.test.":
		add("%s A %s", name, siteA)
	case name == "b.test.":
		add("%s A %s", name, siteB)
	case name == "alias.test.":
		add("%s CNAME edge.cdn.test.", name)
		add("edge.cdn.test. A %s", siteC)
	case strings.HasSuffix(name, ".many.test."): // never sent to
		for i := range 250 {
			add("%s A 192.0.2.%d", name, i)
		}
	case len(labels) > 4 && net.ParseIP(strings.Join(labels[:4], ".")) != nil:
		add("%s A %s", name, strings.Join(labels[:4], "."))
	default:
		reply.Rcode = dns.RcodeNameError
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(datagramSize)
	}
	_ = w.WriteMsg(reply)
}

// queries returns those for names with the given ending.
func (z *nameServer) queries(suffix string) []*dns.Msg {
	z.mu.Lock()
	defer z.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(z.asked), func(m *dns.Msg) bool { return !strings.HasSuffix(m.Question[0].Name, suffix) })
}

func needRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: network namespaces need root")
	}
}

// testRouter is closed when its test ends, if not before.
type testRouter struct {
	*Router
	close func() error
}

func open(t testing.TB, options Options) testRouter {
	t.Helper()
	needRoot(t)
	r, err := Open(options, 0, slog.New(slog.NewTextHandler(t.Output(), nil)))
	require.NoError(t, err)
	wrapped := testRouter{r, sync.OnceValue(r.Close)}
	t.Cleanup(func() { require.NoError(t, wrapped.close()) })
	return wrapped
}

// guest stands in for a VM: a namespace whose frames are copied to and from a link's tap.
type guest struct {
	t    testing.TB
	link *Link
	ns   *network.Namespace
	// unplug ends the copying, as a VMM's exit does.
	unplug func()
}

func (r testRouter) guest(t testing.TB, rules Rules) *guest {
	t.Helper()
	g := &guest{t: t, ns: must(network.New())}
	t.Cleanup(func() { g.ns.Close() })
	inside(g.ns, func() {
		tap := must(netlink.LinkByName(network.Tap))
		check(netlink.AddrDel(tap, must(netlink.ParseAddr(addr.GatewayIP+"/30"))))
		check(netlink.LinkSetHardwareAddr(tap, must(net.ParseMAC(addr.GuestMAC))))
		check(netlink.AddrAdd(tap, must(netlink.ParseAddr(addr.GuestIP+"/30"))))
	})
	g.plugInto(r, rules)
	inside(g.ns, func() { defaultRoute(addr.GatewayIP) })
	return g
}

// plugInto gives the guest a new link, as a start or a resume does.
func (g *guest) plugInto(r testRouter, rules Rules) {
	g.t.Helper()
	link, err := r.Get(rules)
	require.NoError(g.t, err)
	near, far := attach(link.Namespace()), attach(g.ns)
	for _, ends := range [][2]*os.File{{near, far}, {far, near}} {
		go func() {
			frame := make([]byte, 2048)
			for n, err := ends[0].Read(frame); err == nil; n, err = ends[0].Read(frame) {
				_, _ = ends[1].Write(frame[:n])
			}
		}()
	}
	unplug := func() { near.Close(); far.Close() }
	g.link, g.unplug = link, unplug
	g.t.Cleanup(func() { unplug(); link.Close() })
}

func attach(ns *network.Namespace) (tap *os.File) {
	inside(ns, func() {
		check(netlink.LinkSetDown(must(netlink.LinkByName(network.Tap))))
		fd, request := must(unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)), must(unix.NewIfreq(network.Tap))
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
		check(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
		tap = os.NewFile(uintptr(fd), network.Tap)
	})
	check(ns.Activate())
	return tap
}

// resume moves the guest to a new link.
func (g *guest) resume(r testRouter, rules Rules) {
	g.t.Helper()
	g.unplug()
	require.NoError(g.t, g.link.Close())
	g.plugInto(r, rules)
	inside(g.ns, func() { defaultRoute(addr.GatewayIP) })
}

func dialFrom(ns *network.Namespace, kind, target string, timeout time.Duration) (conn net.Conn, err error) {
	err = ns.Do(func() (err error) {
		conn, err = (&net.Dialer{Timeout: timeout, KeepAlive: -1}).DialContext(context.Background(), kind, target)
		return err
	})
	return conn, err
}

// echo returns the address that the server at the other end sees.
func echo(conn net.Conn) (string, error) {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write([]byte("\n")); err != nil {
		return "", err
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(line), err
}

func try(ns *network.Namespace, kind, target string) (string, error) {
	conn, err := dialFrom(ns, kind, target, patience)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return echo(conn)
}

// connect returns a TCP connection that has carried data both ways.
func (g *guest) connect(target string) net.Conn {
	g.t.Helper()
	conn, err := dialFrom(g.ns, "tcp4", target+echoPort, patience)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { conn.Close() })
	_, err = echo(conn)
	require.NoError(g.t, err)
	return conn
}

func withPort(target string) string {
	if strings.Contains(target, ":") {
		return target
	}
	return target + echoPort
}

func (g *guest) reaches(targets ...string) {
	g.t.Helper()
	for _, target := range targets {
		for _, kind := range []string{"tcp4", "udp4"} {
			_, err := try(g.ns, kind, withPort(target))
			require.NoError(g.t, err, "%s %s", kind, target)
		}
	}
}

// isRefused wants an error from the network, so a timeout does not pass. A closed
// UDP port would give another.
func (g *guest) isRefused(targets ...string) {
	g.t.Helper()
	for _, target := range targets {
		_, err := try(g.ns, "tcp4", withPort(target))
		require.ErrorIs(g.t, err, unix.ECONNREFUSED, target)
		_, err = try(g.ns, "udp4", withPort(target))
		require.ErrorIs(g.t, err, unix.EHOSTUNREACH, target)
	}
}

func (g *guest) set(rules Rules) {
	g.t.Helper()
	require.NoError(g.t, g.link.SetRules(rules))
}

func (g *guest) ask(kind string, query *dns.Msg) *dns.Msg {
	g.t.Helper()
	conn, err := dialFrom(g.ns, kind, addr.GatewayIP+":53", patience)
	require.NoError(g.t, err)
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
	require.NoError(g.t, err)
	return reply
}

func question(name string) *dns.Msg { return new(dns.Msg).SetQuestion(dns.Fqdn(name), dns.TypeA) }

// lookUp returns a name's addresses, or else the reply's code.
func (g *guest) lookUp(name string) string {
	g.t.Helper()
	reply := g.ask("udp4", question(name))
	var found []string
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			found = append(found, a.A.String())
		}
	}
	if len(found) == 0 {
		return dns.RcodeToString[reply.Rcode]
	}
	return strings.Join(found, " ")
}

func listenUDP(t testing.TB, ns *network.Namespace, at string) (conn net.PacketConn) {
	inside(ns, func() { conn = must(net.ListenPacket("udp4", at)) })
	t.Cleanup(func() { conn.Close() })
	return conn
}

func send(from net.PacketConn, to, text string) {
	must(from.WriteTo([]byte(text), must(net.ResolveUDPAddr("udp4", to))))
}

// receive returns the next datagram, or "" if none comes in time.
func receive(conn net.PacketConn, within time.Duration) (string, net.Addr) {
	check(conn.SetReadDeadline(time.Now().Add(within)))
	buffer := make([]byte, 1500)
	n, from, err := conn.ReadFrom(buffer)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		check(err)
	}
	return string(buffer[:n]), from
}

func requireNext(t testing.TB, conn net.PacketConn, want string) net.Addr {
	t.Helper()
	got, from := receive(conn, patience)
	require.Equal(t, want, got)
	return from
}

func requireSilence(t testing.TB, conn net.PacketConn) {
	t.Helper()
	got, _ := receive(conn, silence)
	require.Empty(t, got)
}

func await(t testing.TB, what string, done func() bool) {
	t.Helper()
	require.Eventually(t, done, patience, 10*time.Millisecond, what)
}
