package rest

import (
	"cmp"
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

func (c *call) setNetwork(body api.UpdateNetwork) (reply, error) {
	rules := c.egress(body.Egress, body.AllowInternetAccess)
	if c.err != nil {
		return reply{}, c.err
	}
	return noContent, c.Sandboxes.SetEgress(c.ctx, c.id, rules)
}

func (c *checker) egress(in api.Egress, internet *bool) sandbox.Egress {
	out := sandbox.Egress{Rules: egress.Rules{Allow: in.AllowOut, Deny: in.DenyOut}, Internet: internet}
	if err := cmp.Or(egress.Rules{Deny: in.DenyOut}.Check(), out.Effective().Check()); err != nil {
		c.fail(invalid("network: %w", err))
	}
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
