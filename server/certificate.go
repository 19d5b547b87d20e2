package server

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"sync"
)

// certificate follows its files, so that a renewal needs no restart.
type certificate struct {
	files TLSConfig
	log   *slog.Logger

	mu      sync.Mutex
	pair    *tls.Certificate
	changed int64
}

func loadCertificate(files TLSConfig, log *slog.Logger) (*certificate, error) {
	c := &certificate{files: files, log: log}
	return c, c.reload()
}

func (c *certificate) reload() error {
	changed := treeChange(c.files.Cert) + treeChange(c.files.Key)
	if c.pair != nil && changed == c.changed {
		return nil
	}
	c.changed = changed
	pair, err := tls.LoadX509KeyPair(c.files.Cert, c.files.Key)
	if err != nil {
		return fmt.Errorf("load tls.cert %s with tls.key %s: %w", c.files.Cert, c.files.Key, err)
	}
	c.pair = &pair
	return nil
}

func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.reload(); err != nil {
		c.log.Warn("keeping the old certificate", "error", err)
	}
	return c.pair, nil
}

// firstValid returns the first of the hosts that the certificate names, or else the first.
func (c *certificate) firstValid(hosts ...string) string {
	pair, _ := c.get(nil)
	if leaf, err := x509.ParseCertificate(pair.Certificate[0]); err == nil {
		for _, host := range hosts {
			if leaf.VerifyHostname(host) == nil {
				return host
			}
		}
	}
	return hosts[0]
}
