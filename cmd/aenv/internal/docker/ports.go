package docker

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"

	"github.com/moby/moby/api/types/network"

	"aenv/internal/wait"
)

// publish listens for each binding until closePorts, and returns them with the addresses that it has got.
// One that names no address is on loopback.
func (b *box) publish(wanted network.PortMap) (network.PortMap, error) {
	ctx, cancel := context.WithCancel(b.ctx)
	var listeners []net.Listener
	b.closePorts = func() {
		cancel()
		for _, l := range listeners {
			l.Close()
		}
	}
	got := network.PortMap{}
	for port, bindings := range wanted {
		for _, binding := range bindings {
			ip := cmp.Or(binding.HostIP, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
			l, err := net.Listen("tcp", net.JoinHostPort(ip.String(), cmp.Or(binding.HostPort, "0")))
			if err != nil {
				return nil, fmt.Errorf("cannot publish %s: port is already allocated, or is not one of this host's: %w", port, err)
			}
			listeners = append(listeners, l)
			context.AfterFunc(ctx, func() { l.Close() })
			got[port] = append(got[port], network.PortBinding{HostIP: ip, HostPort: strconv.Itoa(l.Addr().(*net.TCPAddr).Port)})
			go func() {
				for ctx.Err() == nil {
					if conn, err := l.Accept(); err == nil {
						go b.forward(ctx, conn.(*net.TCPConn), int(port.Num()))
					} else {
						wait.For(ctx, firstMend) // for descriptors to come free
					}
				}
			}()
		}
	}
	return got, nil
}

// forward closes a connection that the container does not take, as Docker does.
func (b *box) forward(ctx context.Context, client *net.TCPConn, port int) {
	defer b.use()()
	defer client.Close()
	server, err := b.Node.Dial(ctx, b.now().Sandbox, port)
	if b.wake(); err != nil {
		return
	}
	b.serve()
	defer server.Close()
	defer context.AfterFunc(ctx, func() { client.Close(); server.Close() })()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		_, _ = io.Copy(server, client) // its end is all that matters
		_ = server.CloseWrite()
	}()
	if _, err := io.Copy(client, server); err == nil && client.CloseWrite() == nil {
		<-sent
	}
}
