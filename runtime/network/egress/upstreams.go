package egress

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
)

var resolvConf = "/etc/resolv.conf"

// A guest's C library asks again after five seconds.
const serverTimeout, queryTimeout = 4 * time.Second, 10 * time.Second

// upstreams are the resolvers that the node asks, from its own namespace.
type upstreams struct {
	fixed   bool
	servers atomic.Pointer[[]string]
	// preferred is the one that answered last, so that not every query waits for a dead one.
	preferred atomic.Int64
}

func newUpstreams(configured []string) *upstreams {
	u := &upstreams{fixed: len(configured) > 0}
	u.servers.Store(&configured)
	u.reload()
	return u
}

// reload follows the host's file. Without a server there, it falls back as the C library does.
func (u *upstreams) reload() {
	if u.fixed {
		return
	}
	servers := []string{"127.0.0.1:53"}
	if config, err := dns.ClientConfigFromFile(resolvConf); err == nil && len(config.Servers) > 0 {
		servers = nil
		for _, server := range config.Servers {
			servers = append(servers, net.JoinHostPort(server, "53"))
		}
	}
	u.servers.Store(&servers)
}

// ask returns the first reply that has records or says that there are none.
func (u *upstreams) ask(ctx context.Context, name string, kind uint16) (reply *dns.Msg, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	servers, first := *u.servers.Load(), int(u.preferred.Load())
	for i := range servers {
		at := (first + i) % len(servers)
		query := new(dns.Msg).SetQuestion(name, kind).SetEdns0(datagramSize, false)
		reply, _, err = (&dns.Client{Timeout: serverTimeout}).ExchangeContext(ctx, query, servers[at])
		if reply != nil && reply.Truncated {
			reply, _, err = (&dns.Client{Net: "tcp", Timeout: serverTimeout}).ExchangeContext(ctx, query, servers[at])
		}
		if err != nil {
			continue
		}
		if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
			if at != first {
				u.preferred.Store(int64(at))
			}
			return reply, nil
		}
		err = fmt.Errorf("%s answers %s", servers[at], dns.RcodeToString[reply.Rcode])
	}
	return nil, err
}
