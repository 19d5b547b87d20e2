package scheduler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"aenv/internal/cluster"
)

const etcdQuota = 8 << 30

// EtcdOptions describe an embedded member of etcd.
type EtcdOptions struct {
	Dir                string
	Listen, PeerListen string // HOST:PORT
	// Peers are all members' HOST:PORT by name, Name among them, or empty for one alone.
	Name  string
	Peers map[string]string
}

// Etcd is a running member.
type Etcd struct {
	*embed.Etcd
	level zap.AtomicLevel
}

// Close does not log the ends of its listeners as failures.
func (e *Etcd) Close() {
	e.level.SetLevel(zap.PanicLevel)
	e.Etcd.Close()
}

// StartEtcd returns once the member belongs to a working cluster. It takes only the secret's holders.
func StartEtcd(ctx context.Context, o EtcdOptions, secret *cluster.Secret, log *slog.Logger) (*Etcd, error) {
	cert, key := filepath.Join(o.Dir, "cert.pem"), filepath.Join(o.Dir, "key.pem")
	if err := errors.Join(os.MkdirAll(o.Dir, 0o700), os.WriteFile(cert, secret.CertPEM, 0o600), os.WriteFile(key, secret.KeyPEM, 0o600)); err != nil {
		return nil, err
	}
	urls := func(address string) []url.URL {
		if host, port, _ := net.SplitHostPort(address); host == "" {
			address = net.JoinHostPort("0.0.0.0", port)
		}
		return []url.URL{{Scheme: "https", Host: address}}
	}
	if len(o.Peers) == 0 { // nobody will call it
		o.Name, o.PeerListen, o.Peers = "alone", "127.0.0.1:0", map[string]string{"alone": "127.0.0.1:2380"}
	}
	var members []string
	for name, address := range o.Peers {
		members = append(members, name+"=https://"+address)
	}
	c := embed.NewConfig()
	c.Name, c.Dir, c.InitialCluster = o.Name, filepath.Join(o.Dir, "data"), strings.Join(members, ",")
	e, lines := &Etcd{level: zap.NewAtomicLevelAt(zap.ErrorLevel)}, slog.NewLogLogger(log.With("part", "etcd").Handler(), slog.LevelError).Writer()
	c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "msg"}), zapcore.AddSync(lines), e.level)))
	c.ListenClientUrls, c.AdvertiseClientUrls = urls(o.Listen), urls(o.Listen)
	c.ListenPeerUrls, c.AdvertisePeerUrls = urls(o.PeerListen), urls(o.Peers[o.Name])
	c.ClientTLSInfo = transport.TLSInfo{CertFile: cert, KeyFile: key, TrustedCAFile: cert, ClientCertAuth: true, ServerName: cluster.ServerName, SkipClientSANVerify: true}
	c.PeerTLSInfo, c.EnableGRPCGateway = c.ClientTLSInfo, false
	c.AutoCompactionMode, c.AutoCompactionRetention, c.QuotaBackendBytes = embed.CompactorModePeriodic, "5m", etcdQuota
	var err error
	if e.Etcd, err = embed.StartEtcd(c); err != nil {
		return nil, fmt.Errorf("start the embedded etcd: %w", err)
	}
	select {
	case <-e.Server.ReadyNotify():
		return e, nil
	case err = <-e.Err():
	case <-ctx.Done():
		err = ctx.Err()
	}
	e.Server.Stop()
	e.Close()
	return nil, err
}
