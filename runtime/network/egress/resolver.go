package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/time/rate"
)

// What one guest can make the resolver do. Further queries wait in the socket's
// buffer, and further connections are reset.
const (
	maxQueries       = 32
	maxDNSStreams    = 8
	queriesPerSecond = 500
	streamTimeout    = 10 * time.Second
	// datagramSize is the most that crosses any network unfragmented.
	datagramSize = 1232
)

// listen starts the guest's resolver. The calling thread is in the link's namespace.
func (l *Link) listen() error {
	if err := setSysctl("core/somaxconn", "32"); err != nil {
		return err
	}
	at := netip.AddrPortFrom(gatewayIP, 53)
	datagrams, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(at))
	if err != nil {
		return fmt.Errorf("start the guest's resolver: %w", err)
	}
	l.sockets = append(l.sockets, datagrams)
	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(at))
	if err != nil {
		return fmt.Errorf("start the guest's resolver: %w", err)
	}
	l.sockets = append(l.sockets, streams)
	pace := rate.NewLimiter(queriesPerSecond, queriesPerSecond)
	go l.serveDatagrams(datagrams, pace)
	go l.serveStreams(streams, pace)
	return nil
}

func (l *Link) serveDatagrams(conn *net.UDPConn, pace *rate.Limiter) {
	busy, buffer := make(chan struct{}, maxQueries), make([]byte, datagramSize)
	for pace.Wait(l.open) == nil {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		query := new(dns.Msg)
		if err != nil || query.Unpack(slices.Clone(buffer[:n])) != nil || query.Response {
			continue
		}
		busy <- struct{}{}
		go func() {
			defer func() { <-busy }()
			reply, size := l.answer(query), dns.MinMsgSize
			if edns := query.IsEdns0(); edns != nil {
				size = min(int(edns.UDPSize()), datagramSize)
			}
			reply.Truncate(size)
			if packed, err := reply.Pack(); err == nil {
				_, _ = conn.WriteToUDPAddrPort(packed, from)
			}
		}()
	}
}

func (l *Link) serveStreams(listener *net.TCPListener, pace *rate.Limiter) {
	busy := make(chan struct{}, maxDNSStreams)
	for pace.Wait(l.open) == nil {
		conn, err := listener.AcceptTCP()
		if err != nil {
			continue
		}
		select {
		case busy <- struct{}{}:
			go func() {
				defer func() { <-busy }()
				l.serveStream(conn, pace)
			}()
		default:
			_ = conn.SetLinger(0)
			conn.Close()
		}
	}
}

func (l *Link) serveStream(conn *net.TCPConn, pace *rate.Limiter) {
	defer conn.Close()
	defer context.AfterFunc(l.open, func() { conn.Close() })()
	stream := dns.Conn{Conn: conn}
	for pace.Wait(l.open) == nil {
		_ = conn.SetReadDeadline(time.Now().Add(streamTimeout))
		query, err := stream.ReadMsg()
		if err != nil || query.Response {
			return
		}
		reply := l.answer(query)
		reply.Compress = true
		_ = conn.SetWriteDeadline(time.Now().Add(streamTimeout))
		if stream.WriteMsg(reply) != nil {
			_ = conn.SetLinger(0) // or the kernel would keep what the guest does not read
			return
		}
	}
}

// answer passes on nothing of a query but its name and type.
func (l *Link) answer(query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		reply.SetEdns0(datagramSize, false)
	}
	if len(query.Question) != 1 {
		reply.Rcode = dns.RcodeFormatError
		return reply
	}
	q := query.Question[0]
	name := dns.CanonicalName(q.Name)
	switch {
	case query.Opcode != dns.OpcodeQuery || q.Qclass != dns.ClassINET || dns.TypeTKEY <= q.Qtype && q.Qtype <= dns.TypeANY:
		reply.Rcode = dns.RcodeNotImplemented // updates, zone transfers and the like
	case !l.resolves(name):
		reply.Rcode = dns.RcodeNameError // musl would ignore a refusal, and wait
	case q.Qtype == dns.TypeAAAA: // a guest has no IPv6
	default:
		if err := l.resolve(name, q.Qtype, reply); err != nil {
			reply.Rcode, reply.Answer, reply.Ns = dns.RcodeServerFailure, nil, nil
		}
	}
	return reply
}

func (l *Link) resolve(name string, kind uint16, reply *dns.Msg) error {
	found, err := l.router.upstreams.ask(l.open, name, kind)
	if err != nil {
		return err
	}
	reply.Rcode, reply.Ns = found.Rcode, found.Ns
	var addresses []netip.Addr
	for _, record := range found.Answer {
		if a, ok := record.(*dns.A); ok {
			if l.router.guards.hide(addressOf(a.A)) {
				continue
			}
			addresses = append(addresses, addressOf(a.A))
		}
		reply.Answer = append(reply.Answer, record)
	}
	err = l.learn(name, addresses)
	if err != nil && !errors.Is(err, context.Canceled) {
		l.router.log.Warn("cannot open the way to an allowed domain", "name", name, "error", err)
	}
	return err
}
