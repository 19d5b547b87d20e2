package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
)

func TestSDKRoutesByHostNameOverTLS(t *testing.T) {
	needGuests(t)
	const address, zone = "127.0.53.1", "aenv.test" // a loopback address of its own has its usual ports free
	dir := t.TempDir()
	issueWildcard(t, dir, zone)
	resolveWildcard(t, address, zone)
	resolver := filepath.Join(dir, "resolv.conf")
	require.NoError(t, os.WriteFile(resolver, []byte("nameserver "+address+"\n"), 0o600))

	n := newNode(t, fmt.Sprintf("[tls]\ncert = '%s/cert.pem'\nkey = '%[1]s/key.pem'\n", dir), "AENV_REPO="+sharedNode(t).repo(),
		"AENV_LISTEN="+address+":443", "AENV_SANDBOX_LISTEN="+address+":8443", "AENV_DOMAIN="+zone+":8443")
	cmd := n.sdkCommand(t, slices.Concat(
		[]string{"unshare", "--mount", "sh", "-c", `mount --bind "$0" /etc/resolv.conf && exec "$@"`, resolver},
		[]string{sdkPath(t, "AENV_TEST_PYTHON"), "-B"}, pytestArgs("test_hostnames.py"))...)
	cmd.Env = slices.DeleteFunc(cmd.Env, func(pair string) bool { return strings.HasPrefix(pair, "E2B_SANDBOX_URL=") })
	cmd.Env = append(cmd.Env, "E2B_API_URL=https://api."+zone, "SSL_CERT_FILE="+filepath.Join(dir, "ca.pem"), "no_proxy=*", "NO_PROXY=*")
	require.Regexp(t, `\d+ passed in`, sdkOutput(t, cmd))
}

// issueWildcard writes a new authority to ca.pem, and its certificate for *.zone to cert.pem and key.pem.
func issueWildcard(t *testing.T, dir, zone string) {
	write := func(name, kind string, der []byte, err error) {
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	write("key.pem", "PRIVATE KEY", der, err)

	from, until := time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority"}, NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign, SubjectKeyId: []byte{1},
	}
	der, err = x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
	write("ca.pem", "CERTIFICATE", der, err)
	leaf := &x509.Certificate{Subject: pkix.Name{CommonName: zone}, NotBefore: from, NotAfter: until, DNSNames: []string{"*." + zone}}
	der, err = x509.CreateCertificate(rand.Reader, leaf, ca, key.Public(), key)
	write("cert.pem", "CERTIFICATE", der, err)
}

// resolveWildcard serves DNS on an address, and gives that address for every name in a zone.
func resolveWildcard(t *testing.T, address, zone string) {
	conn, err := net.ListenPacket("udp", address+":53")
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	mux := dns.NewServeMux()
	mux.HandleFunc(zone+".", func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Authoritative = true
		if q := query.Question[0]; q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: q.Qclass}, A: net.ParseIP(address)}}
		}
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, conn, mux) }()
}
