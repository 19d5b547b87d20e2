package proxy

import (
	"net/http"

	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

func isTunnel(r *http.Request, t *Target) bool {
	return r.Header.Get(api.HeaderTunnel) != "" && r.Header.Get("Upgrade") != "" && t.Port != guest.Port
}

// tunnel answers a request itself, with a connection to the guest's port as the upgraded protocol.
type tunnel struct {
	machine sandbox.Machine
	port    int
}

func (t tunnel) RoundTrip(r *http.Request) (*http.Response, error) {
	conn, err := t.machine.Dial(r.Context(), t.port)
	if err != nil {
		return nil, err
	}
	header := http.Header{"Connection": {"Upgrade"}, "Upgrade": {r.Header.Get("Upgrade")}}
	return &http.Response{StatusCode: http.StatusSwitchingProtocols, ProtoMajor: 1, ProtoMinor: 1, Header: header, Body: conn}, nil
}
