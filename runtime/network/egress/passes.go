package egress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A pass is a rule at the end of another firewall's forward chain, such as
// Docker's, that exempts sandboxes from a policy of drop. The chain's own rules
// come first and still hold. iptables can read a pass.
var passComment = userdata.AppendString(nil, userdata.TypeComment, "aenv sandboxes")

// passFirewalls adds the passes that are missing, and reports where it cannot.
func (h *host) passFirewalls() {
	const advice = "if sandboxes have no internet, have it accept forwarding from and to the devices " + devicePrefix + "*"
	if err := withFirewall(h.addPasses); err != nil {
		h.warnOnce("cannot get past the host's firewall; "+advice, err)
	}
	legacy, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names")
	if bytes.Contains(legacy, []byte("filter")) {
		h.warnOnce("the FORWARD policy of the host's firewall may be DROP, as Docker sets it; "+advice, errors.New("it uses iptables-legacy"))
	}
}

func (h *host) addPasses(f *firewall) error {
	return f.eachForwardChain(func(c *nftables.Chain, passes []*nftables.Rule) error {
		if len(passes) > 0 || c.Policy == nil || *c.Policy != nftables.ChainPolicyDrop {
			return nil
		}
		for _, match := range []clause{fromUplink, toUplink} {
			f.AddRule(&nftables.Rule{Table: c.Table, Chain: c, Exprs: rule(match.then(&expr.Counter{}), accept), UserData: passComment})
		}
		if err := f.commit(); err != nil {
			return err
		}
		h.log.Info("the host's firewall drops forwarded packets, so two rules now exempt sandboxes", "table", c.Table.Name, "chain", c.Name)
		return nil
	})
}

func removePasses(f *firewall) error {
	return f.eachForwardChain(func(_ *nftables.Chain, passes []*nftables.Rule) error {
		for _, pass := range passes {
			if err := f.DelRule(pass); err != nil {
				return err
			}
		}
		return f.commit()
	})
}

// eachForwardChain visits the chains that judge forwarded IPv4 packets.
func (f *firewall) eachForwardChain(visit func(c *nftables.Chain, passes []*nftables.Rule) error) error {
	chains, err := f.ListChains()
	if err != nil {
		return fmt.Errorf("list nftables chains: %w", err)
	}
	for _, c := range chains {
		ours := c.Table.Name == hostTable.Name || c.Table.Name == fenceTable.Name
		ipv4 := c.Table.Family == nftables.TableFamilyIPv4 || c.Table.Family == nftables.TableFamilyINet
		if ours || !ipv4 || c.Hooknum == nil || *c.Hooknum != *nftables.ChainHookForward {
			continue
		}
		passes, err := f.passesIn(c)
		if err == nil {
			err = visit(c, passes)
		}
		if err != nil {
			return fmt.Errorf("chain %s of table %s: %w", c.Name, c.Table.Name, err)
		}
	}
	return nil
}

// passesIn reads only the handles and comments of a chain's rules, since the
// library fails on some expressions that other firewalls use.
func (f *firewall) passesIn(c *nftables.Chain) (passes []*nftables.Rule, err error) {
	request := netlink.NewAttributeEncoder()
	request.String(unix.NFTA_RULE_TABLE, c.Table.Name)
	request.String(unix.NFTA_RULE_CHAIN, c.Name)
	attributes, err := request.Encode()
	if err != nil {
		return nil, err
	}
	header := []byte{byte(c.Table.Family), unix.NFNETLINK_V0, 0, 0}
	rules, err := f.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: netlink.Request | netlink.Dump},
		Data:   append(header, attributes...),
	})
	if err != nil {
		return nil, err
	}
	for _, message := range rules {
		fields, err := netlink.NewAttributeDecoder(message.Data[len(header):])
		if err != nil {
			return nil, err
		}
		fields.ByteOrder = binary.BigEndian
		r := &nftables.Rule{Table: c.Table, Chain: c}
		for fields.Next() {
			switch fields.Type() {
			case unix.NFTA_RULE_HANDLE:
				r.Handle = fields.Uint64()
			case unix.NFTA_RULE_USERDATA:
				r.UserData = fields.Bytes()
			}
		}
		if bytes.Equal(r.UserData, passComment) {
			passes = append(passes, r)
		}
	}
	return passes, nil
}
