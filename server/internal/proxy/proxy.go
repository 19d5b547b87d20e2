// Package proxy forwards requests to the ports of running sandboxes.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"strconv"
	"sync"
	"syscall"

	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/machine"
	"aenv/server/internal/rest"
)

// The SDKs look for "was not found" and "port is not open" in a 502.
const (
	notFound   = "The sandbox was not found"
	portClosed = "The sandbox is running but port is not open"
)

// Handler forwards each request that names a sandbox in its headers, and gives
// the others to next. find returns nil for a sandbox that is not running.
func Handler(find func(id string) *machine.Machine, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id := r.Header.Get(api.HeaderSandboxID)
		if id == "" {
			next.ServeHTTP(w, r)
			return
		}
		port, refusal := targetPort(r)
		m := find(id)
		switch {
		case refusal != nil:
			rest.WriteError(w, refusal)
		case m == nil:
			rest.WriteError(w, &api.Error{Code: http.StatusBadGateway, Message: notFound, SandboxID: id})
		default:
			forward(w, r, m, id, port)
		}
	})
}

func targetPort(r *http.Request) (int, *api.Error) {
	text := r.Header.Get(api.HeaderSandboxPort)
	if text == "" {
		return guest.Port, nil
	}
	port, err := strconv.ParseUint(text, 10, 16)
	switch {
	case err != nil || port == 0:
		return 0, &api.Error{Code: http.StatusBadRequest, Message: fmt.Sprintf("%s must be a port from 1 to 65535, not %.20q", api.HeaderSandboxPort, text)}
	case port == guest.ControlPort:
		return 0, &api.Error{Code: http.StatusForbidden, Message: fmt.Sprintf("port %d belongs to the node", port)}
	}
	return int(port), nil
}

// forward streams both ways without buffering, until the machine stops.
func forward(w http.ResponseWriter, r *http.Request, m *machine.Machine, id string, port int) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(m.Alive(), cancel)()
	proxy := httputil.ReverseProxy{
		Transport:     m,
		FlushInterval: -1,
		BufferPool:    &buffers,
		ErrorLog:      quiet,
		Rewrite: func(pr *httputil.ProxyRequest) {
			pr.Out.URL.Scheme, pr.Out.URL.Host = "http", "guest:"+strconv.Itoa(port)
			pr.Out.Header.Del(api.HeaderAPIKey) // a guest must never learn it
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			failure := &api.Error{Code: http.StatusBadGateway, SandboxID: id, Port: port}
			switch {
			case m.Alive().Err() != nil:
				failure.Message = notFound
			case errors.Is(err, syscall.ECONNREFUSED):
				failure.Message = portClosed
			default:
				failure.Message = fmt.Sprintf("The sandbox is running but gave no valid answer: %.200v", err)
			}
			rest.WriteError(w, failure)
		},
	}
	// Without this, an answer that starts early would cut the request's body off.
	_ = http.NewResponseController(w).EnableFullDuplex()
	proxy.ServeHTTP(w, r.WithContext(ctx))
}

// quiet drops the complaints about broken streams, which every pause causes.
var quiet = log.New(io.Discard, "", 0)

const bufferSize = 32 << 10

type bufferPool struct{ pool sync.Pool }

var buffers = bufferPool{sync.Pool{New: func() any { return new([bufferSize]byte) }}}

func (p *bufferPool) Get() []byte  { return p.pool.Get().(*[bufferSize]byte)[:] }
func (p *bufferPool) Put(b []byte) { p.pool.Put((*[bufferSize]byte)(b)) }
