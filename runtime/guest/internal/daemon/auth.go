package daemon

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"aenv/runtime/guest/internal/caller"
	"aenv/runtime/guest/internal/control"
)

const defaultKeepalive = 90 * time.Second

// authenticate checks a request's token or signature, and says who sent it.
func (run *run) authenticate(r *http.Request, host netip.Addr) (caller.Request, error) {
	sender := caller.Request{Defaults: &run.defaults, Keepalive: defaultKeepalive, Lossless: r.Header.Get("Aenv-Lossless") != ""}
	if seconds, err := strconv.ParseUint(r.Header.Get("Keepalive-Ping-Interval"), 10, 31); err == nil && seconds > 0 {
		sender.Keepalive = time.Duration(seconds) * time.Second
	}
	sender.Offset = -1
	if offset, err := strconv.ParseUint(r.Header.Get(control.HeaderOffset), 10, 63); err == nil {
		sender.Offset = int64(offset)
	}
	isFiles := r.URL.Path == "/files"
	if isFiles {
		sender.Username = r.URL.Query().Get("username")
	}
	switch token := r.Header.Get("X-Access-Token"); {
	case run.token == "" || equal(token, run.token):
	case token == "" && r.URL.Path == "/envs" && fromInside(r, host):
		// Code interpreters ask for the variables that any command is given.
	case isFiles && token == "":
		// The signature covers the query's user, so no header may name another.
		return sender, run.checkSignature(r)
	default:
		return sender, errors.New("X-Access-Token is missing or wrong")
	}
	var err error
	if sender.Username == "" {
		sender.Username, err = basicUser(r.Header.Get("Authorization"))
	}
	return sender, err
}

// fromInside tells whether a program of the guest asked for localhost. Checking
// the name keeps out a web page whose domain has been pointed there.
func fromInside(r *http.Request, host netip.Addr) bool {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	name, _, _ := net.SplitHostPort(r.Host)
	return peer.Addr().IsLoopback() && peer.Addr() != host && (name == "localhost" || net.ParseIP(name).IsLoopback())
}

// basicUser takes everything before the last colon, since USER:GROUP holds one.
func basicUser(header string) (string, error) {
	scheme, encoded, _ := strings.Cut(header, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return "", nil
	}
	decoded, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return "", fmt.Errorf("malformed Authorization header: %w", err)
	}
	user := string(decoded)
	if i := strings.LastIndexByte(user, ':'); i >= 0 {
		user = user[:i]
	}
	return user, nil
}

func (run *run) checkSignature(r *http.Request) error {
	query := r.URL.Query()
	if !query.Has("signature") {
		return errors.New("missing signature query parameter")
	}
	operation := "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	signed := query.Get("path") + ":" + operation + ":" + query.Get("username") + ":" + run.token
	expired := false
	if query.Has("signature_expiration") {
		expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil {
			return errors.New("signature_expiration is not a Unix time")
		}
		signed += ":" + strconv.FormatInt(expiry, 10)
		expired = expiry < time.Now().Unix()
	}
	sum := sha256.Sum256([]byte(signed))
	// A '+' that nobody escaped arrives as a space.
	if !equal(strings.ReplaceAll(query.Get("signature"), " ", "+"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:])) {
		return errors.New("invalid signature")
	}
	if expired {
		return errors.New("signature is already expired")
	}
	return nil
}

func equal(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }
