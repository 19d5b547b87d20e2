package egress

import (
	"fmt"

	"github.com/vishvananda/netlink"

	"aenv/runtime/network"
)

// Check tries what a node asks of the host's kernel, in a namespace that it throws away.
func Check() error {
	ns, err := network.New()
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(func() error {
		if err := netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: uplinkName}, PeerName: "peer"}); err != nil {
			return fmt.Errorf("make a veth pair: %w", err)
		}
		if err := setSysctl(forwarding, "1"); err != nil {
			return err
		}
		return withFirewall(func(f *firewall) error {
			f.writeHost()
			return f.commit()
		})
	})
}
