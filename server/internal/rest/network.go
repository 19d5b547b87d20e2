package rest

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"

	"aenv/runtime/guest"
	"aenv/runtime/network/egress"
	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

const (
	maxHTTPSPorts = 128
	maxHost       = 300
)

func (s *Service) setNetwork(r *http.Request) (reply, error) {
	body, err := decode[api.UpdateNetwork](r)
	c := checker{err}
	fields := fieldsOf(r)
	for _, name := range []string{"allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts", "network"} {
		if fields[name] != nil {
			c.fail(invalid("%s can be set only when a sandbox is created; this route takes allowOut, denyOut and allow_internet_access", name))
		}
	}
	rules := c.egress(body.Egress, body.AllowInternetAccess, fields)
	if c.err != nil {
		return reply{}, c.err
	}
	return noContent, s.Sandboxes.SetEgress(r.Context(), pathID(r), rules)
}

func (c *checker) egress(in api.Egress, internet *bool, fields map[string]json.RawMessage) sandbox.Egress {
	// The field has two spellings, and a restriction in either holds.
	if other := fields["allowInternetAccess"]; other != nil && !isFalse(internet) && json.Unmarshal(other, &internet) != nil {
		c.fail(invalid("allowInternetAccess: want true or false"))
	}
	out := sandbox.Egress{Rules: egress.Rules{Allow: in.AllowOut, Deny: in.DenyOut}, Internet: internet}
	if err := cmp.Or(egress.Rules{Deny: in.DenyOut}.Check(), out.Effective().Check()); err != nil {
		c.fail(invalid("network: %w", err))
	}
	c.unused("network.rules", in.Rules)
	c.unused("network.egressProxy", in.EgressProxy)
	c.unused("network.dnsServers", in.DNSServers)
	return out
}

func (c *checker) ingress(in api.Network) sandbox.Ingress {
	out := sandbox.Ingress{Private: isFalse(in.AllowPublicTraffic), HideLocalhost: isFalse(in.ExposeLocalhostPorts), MaskHost: in.MaskRequestHost}
	if len(out.MaskHost) > maxHost || !httpguts.ValidHostHeader(strings.ReplaceAll(out.MaskHost, api.PortVariable, "1")) {
		c.fail(invalid("network.maskRequestHost must be HOST or HOST:PORT, not %.100q", out.MaskHost))
	}
	if len(in.HTTPSPorts) > maxHTTPSPorts {
		c.fail(invalid("network.httpsPorts takes at most %d ports, not %d", maxHTTPSPorts, len(in.HTTPSPorts)))
	}
	for _, port := range in.HTTPSPorts {
		if port == guest.Port {
			c.fail(invalid("network.httpsPorts: port %d is the guest daemon's", port))
		}
		out.HTTPSPorts = append(out.HTTPSPorts, int(c.number("network.httpsPorts", &port, 0, 1, 65535)))
	}
	return out
}

func networkOf(s sandbox.Settings) *api.Network {
	out := &api.Network{
		Egress:             api.Egress{AllowOut: s.Egress.Allow, DenyOut: s.Egress.Deny},
		AllowPublicTraffic: new(!s.Ingress.Private), ExposeLocalhostPorts: new(!s.Ingress.HideLocalhost), MaskRequestHost: s.Ingress.MaskHost,
	}
	for _, port := range s.Ingress.HTTPSPorts {
		out.HTTPSPorts = append(out.HTTPSPorts, int64(port))
	}
	return out
}
