package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"

	"aenv/internal/cluster"
)

// ClusterConfig joins a node, a gateway or a scheduler to the others. docs/reference/settings.md explains each setting.
type ClusterConfig struct {
	Token      string   `toml:"token"`
	Schedulers []string `toml:"schedulers"`
	// Etcd is empty for the one that the schedulers embed.
	Etcd         []string `toml:"etcd"`
	EtcdCA       string   `toml:"etcd_ca"`
	EtcdCert     string   `toml:"etcd_cert"`
	EtcdKey      string   `toml:"etcd_key"`
	EtcdUser     string   `toml:"etcd_user"`
	EtcdPassword string   `toml:"etcd_password"`

	// These are a node's.
	Listen             string   `toml:"listen"`
	Advertise          string   `toml:"advertise"`
	Lease              Duration `toml:"lease"`
	CheckpointInterval Duration `toml:"checkpoint_interval"`
	P2P                bool     `toml:"p2p"`
	P2PRelay           string   `toml:"p2p_relay"`
}

// GatewayConfig holds a gateway's own settings.
type GatewayConfig struct {
	Listen    string   `toml:"listen"`
	LostAfter Duration `toml:"lost_after"`
	Spread    int      `toml:"spread"`
}

// SchedulerConfig holds a scheduler's own settings.
type SchedulerConfig struct {
	Listen string `toml:"listen"`
	// Advertise is this replica's own entry of ClusterConfig.Schedulers, if several embed etcd.
	Advertise string `toml:"advertise"`
}

// An embedded etcd takes the two ports after its scheduler's, for clients and for its peers.
const etcdClientOffset, etcdPeerOffset = 1, 2

// minLease is well above the time in which etcd elects a leader.
const minLease = 5 * time.Second

func (c *Config) checkCluster() error {
	for key, addresses := range map[string][]string{
		"cluster.schedulers": c.Cluster.Schedulers, "cluster.listen": {c.Cluster.Listen}, "gateway.listen": {c.Gateway.Listen}, "scheduler.listen": {c.Scheduler.Listen},
	} {
		for _, address := range addresses {
			if _, err := withOffset(address, 0); err != nil {
				return fmt.Errorf("%s: %w", key, err)
			}
		}
	}
	switch k := c.Cluster; {
	case k.Lease.Duration < minLease:
		return fmt.Errorf("cluster.lease must be at least %s", minLease)
	case k.CheckpointInterval.Duration != 0 && k.CheckpointInterval.Duration < time.Second:
		return errors.New(`cluster.checkpoint_interval must be "0s" or at least "1s"`)
	case len(k.Schedulers) == 0 && (k.P2P || k.CheckpointInterval.Duration != 0):
		return errors.New("cluster.p2p and cluster.checkpoint_interval need cluster.schedulers")
	case c.Gateway.Spread < 0:
		return errors.New("gateway.spread must not be negative")
	}
	return nil
}

func withOffset(address string, offset uint16) (string, error) {
	host, digits, err := net.SplitHostPort(address)
	var port uint16
	if _, bad := fmt.Sscanf(digits+"\n", "%d\n", &port); err != nil || bad != nil || port+offset < port {
		return "", fmt.Errorf("%q is not HOST:PORT", address)
	}
	return net.JoinHostPort(host, fmt.Sprint(port+offset)), nil
}

// splitList reads a list from the environment.
func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

// connect returns the secret and etcd. The caller closes that.
func (c ClusterConfig) connect() (*cluster.Secret, *cluster.Store, error) {
	secret, err := cluster.NewSecret(strings.TrimSpace(c.Token))
	if err != nil {
		return nil, nil, err
	}
	etcd := cluster.Etcd{Endpoints: c.Etcd, Username: c.EtcdUser, Password: c.EtcdPassword}
	if len(c.Etcd) == 0 {
		for _, scheduler := range c.Schedulers {
			address, err := withOffset(scheduler, etcdClientOffset)
			if err != nil {
				return nil, nil, err
			}
			etcd.Endpoints, etcd.TLS = append(etcd.Endpoints, "https://"+address), secret.TLS()
		}
	} else if etcd.TLS, err = c.etcdTLS(); err != nil {
		return nil, nil, fmt.Errorf("cluster.etcd_ca, etcd_cert or etcd_key: %w", err)
	}
	if len(etcd.Endpoints) == 0 {
		return nil, nil, errors.New("name the cluster's schedulers, as HOST:PORT in AENV_SCHEDULERS or cluster.schedulers")
	}
	store, err := cluster.Dial(etcd)
	return secret, store, err
}

func (c ClusterConfig) etcdTLS() (*tls.Config, error) {
	if cmp.Or(c.EtcdCA, c.EtcdCert, c.EtcdKey) == "" && !strings.HasPrefix(c.Etcd[0], "https://") {
		return nil, nil
	}
	return transport.TLSInfo{TrustedCAFile: c.EtcdCA, CertFile: c.EtcdCert, KeyFile: c.EtcdKey}.ClientConfig()
}

func (c ClusterConfig) caller(secret *cluster.Secret, fallback *cluster.Placer) *cluster.Caller {
	return &cluster.Caller{Transport: secret.Transport(), APIKey: secret.APIKey, Schedulers: c.Schedulers, Fallback: fallback}
}
