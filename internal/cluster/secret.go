package cluster

import (
	"bytes"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"net"
	"net/http"
	"time"
)

const (
	// ServerName is in every member's certificate, whatever its address.
	ServerName = "aenv-cluster"
	minToken   = 32
)

// Secret is what all members derive from the cluster's token: one key and its certificate.
type Secret struct {
	CertPEM, KeyPEM []byte
	// APIKey is the key on nodes' cluster ports.
	APIKey string

	cert tls.Certificate
}

// NewSecret gives the same result for the same token.
func NewSecret(token string) (*Secret, error) {
	if len(token) < minToken {
		return nil, fmt.Errorf("the cluster's token (AENV_CLUSTER_TOKEN, or cluster.token) must have %d or more characters, as `openssl rand -hex 32` gives", minToken)
	}
	seeds, err := hkdf.Key(sha256.New, []byte(token), nil, "aenv cluster 1", 2*ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key := ed25519.NewKeyFromSeed(seeds[:ed25519.SeedSize])
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: ServerName}, DNSNames: []string{ServerName},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	certDER, err := x509.CreateCertificate(nil, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	s := &Secret{
		CertPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), KeyPEM: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
		APIKey: hex.EncodeToString(seeds[ed25519.SeedSize:]), cert: tls.Certificate{Certificate: [][]byte{certDER}, PrivateKey: key},
	}
	return s, nil
}

// TLS serves a client or a server that talks to none but members. A client takes the one
// certificate under any name, since gRPC would insist on the address.
func (s *Secret) TLS() *tls.Config {
	return &tls.Config{
		Certificates: []tls.Certificate{s.cert}, MinVersion: tls.VersionTLS13, ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !bytes.Equal(state.PeerCertificates[0].Raw, s.cert.Certificate[0]) {
				return errors.New("the other side has another cluster token")
			}
			return nil
		},
	}
}

// Transport reaches members, and soon gives up on one that has vanished.
func (s *Secret) Transport() *http.Transport {
	dialer := net.Dialer{Timeout: callTimeout, KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 5 * time.Second, Count: 6}}
	return &http.Transport{
		DialContext: dialer.DialContext, TLSClientConfig: s.TLS(), TLSHandshakeTimeout: 30 * time.Second,
		MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute, DisableCompression: true,
	}
}
