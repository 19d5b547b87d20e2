package api

import "encoding/json"

// PortVariable stands for the port in Network.MaskRequestHost.
const PortVariable = "${PORT}"

// Egress says what a sandbox may reach.
type Egress struct {
	// AllowOut holds addresses, CIDRs, domains and *.domains. It beats DenyOut.
	AllowOut []string `json:"allowOut,omitempty"`
	DenyOut  []string `json:"denyOut,omitempty"`

	// The node refuses these unless they ask for nothing.
	Rules       json.RawMessage `json:"rules,omitempty"`
	EgressProxy json.RawMessage `json:"egressProxy,omitempty"`
	DNSServers  json.RawMessage `json:"dnsServers,omitempty"`
}

// Network is a sandbox's traffic in both directions.
type Network struct {
	Egress
	// AllowPublicTraffic, if false, makes its ports ask for its traffic token.
	AllowPublicTraffic *bool `json:"allowPublicTraffic,omitempty"`
	// MaskRequestHost is the Host that its servers see.
	MaskRequestHost string `json:"maskRequestHost,omitempty"`
	// ExposeLocalhostPorts, if false, hides servers that listen only on its loopback.
	ExposeLocalhostPorts *bool `json:"exposeLocalhostPorts,omitempty"`
	// HTTPSPorts are the ports on which its servers speak TLS.
	HTTPSPorts []int64 `json:"httpsPorts,omitempty"`
}

// UpdateNetwork replaces all of a sandbox's egress rules.
type UpdateNetwork struct {
	Egress
	AllowInternetAccess *bool `json:"allow_internet_access,omitempty"`
}
