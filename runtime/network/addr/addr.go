// Package addr holds the addresses of the link between a guest and its
// gateway. Every guest has the same ones, each in a network namespace of its
// own. Snapshots remember them, so they can never change.
package addr

const (
	// GuestIP is the address of the guest's eth0.
	GuestIP = "169.254.0.21"
	// GatewayIP is the address of the host's tap device.
	GatewayIP = "169.254.0.22"
	// PrefixLen is the length of the link's network prefix.
	PrefixLen = 30
	// GuestMAC is the hardware address of the guest's eth0.
	GuestMAC = "06:00:a9:fe:00:15"
	// GatewayMAC is the hardware address of the host's tap device.
	GatewayMAC = "06:00:a9:fe:00:16"
)
