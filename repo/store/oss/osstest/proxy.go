package osstest

import (
	"context"
	"io"
	"maps"
	"net"
	"net/http"
	"sync"
	"time"
)

// Count is the traffic of one kind of request. Bytes are those of bodies.
type Count struct{ Requests, BytesIn, BytesOut int64 }

// Stats is what a Proxy has seen, faulty requests included.
type Stats struct {
	Total       Count
	Kinds       map[Kind]Count
	Faults      map[Fault]int
	Connections int
}

// Proxy stands in front of a Server. At first it only counts. Its methods may
// be called at any time, and apply to the requests that arrive after them.
type Proxy struct {
	// Addr is its HOST:PORT.
	Addr string

	upstream  string
	transport *http.Transport
	server    *http.Server

	mu        sync.Mutex
	behaviour behaviour
	plan      Plan
	stats     Stats
}

type behaviour struct {
	latency    time.Duration
	conditions Conditions
	outage     Outage
	outageEnd  chan struct{}
}

type connKey struct{}

// NewProxy listens on a free loopback port until Close.
func NewProxy(s *Server) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{
		Addr: listener.Addr().String(), upstream: s.Addr,
		transport: &http.Transport{MaxIdleConnsPerHost: 256, DisableCompression: true},
		behaviour: behaviour{outageEnd: make(chan struct{})},
	}
	p.ResetStats()
	p.server = &http.Server{Handler: http.HandlerFunc(p.serve), ConnContext: func(ctx context.Context, c net.Conn) context.Context {
		p.locked(func() { p.stats.Connections++ })
		return context.WithValue(ctx, connKey{}, c)
	}}
	go func() { _ = p.server.Serve(listener) }() // it returns at Close
	return p, nil
}

// Location is like Server.Location, through the proxy.
func (p *Proxy) Location(prefix string) string { return location(p.Addr, prefix) }

// Close ends the proxy and its connections.
func (p *Proxy) Close() {
	p.server.Close()
	p.SetOutage(Up)
	p.transport.CloseIdleConnections()
}

func (p *Proxy) locked(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

// SetLatency delays every request.
func (p *Proxy) SetLatency(d time.Duration) { p.locked(func() { p.behaviour.latency = d }) }

// SetConditions changes how conditional writes are treated.
func (p *Proxy) SetConditions(c Conditions) { p.locked(func() { p.behaviour.conditions = c }) }

// SetPlan starts injecting faults, and nil stops it.
func (p *Proxy) SetPlan(plan Plan) { p.locked(func() { p.plan = plan }) }

// SetOutage starts an outage, and Up ends it.
func (p *Proxy) SetOutage(o Outage) {
	p.locked(func() {
		close(p.behaviour.outageEnd)
		p.behaviour.outage, p.behaviour.outageEnd = o, make(chan struct{})
	})
}

// Stats returns the traffic since ResetStats. Whatever a client has received is in it.
func (p *Proxy) Stats() (s Stats) {
	p.locked(func() {
		s = p.stats
		s.Kinds, s.Faults = maps.Clone(s.Kinds), maps.Clone(s.Faults)
	})
	return s
}

// ResetStats counts from zero again.
func (p *Proxy) ResetStats() {
	p.locked(func() { p.stats = Stats{Kinds: map[Kind]Count{}, Faults: map[Fault]int{}} })
}

func (p *Proxy) count(kind Kind, more Count) {
	add := func(c Count) Count {
		return Count{c.Requests + more.Requests, c.BytesIn + more.BytesIn, c.BytesOut + more.BytesOut}
	}
	p.locked(func() { p.stats.Total, p.stats.Kinds[kind] = add(p.stats.Total), add(p.stats.Kinds[kind]) })
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	request := describe(r)
	x := exchange{proxy: p, w: w, r: r, kind: request.Kind}
	p.count(x.kind, Count{Requests: 1})
	p.locked(func() {
		if x.behaviour = p.behaviour; p.plan != nil && x.outage == Up {
			if f := p.plan(request); f.fits(x.kind) {
				x.fault = f
				p.stats.Faults[f]++
			}
		}
	})
	r.Body = counted{r.Body, func(n int64) { p.count(x.kind, Count{BytesIn: n}) }}
	x.run()
}

type counted struct {
	io.ReadCloser
	add func(int64)
}

func (c counted) Read(p []byte) (int, error) {
	n, err := c.ReadCloser.Read(p)
	c.add(int64(n))
	return n, err
}
