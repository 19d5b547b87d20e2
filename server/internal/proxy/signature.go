package proxy

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

func expired(query url.Values) bool {
	at, _ := strconv.ParseInt(query.Get("signature_expiration"), 10, 64) // a malformed one has
	return query.Has("signature_expiration") && at < time.Now().Unix()
}

// signedBy reports whether a token made the signature of a file URL.
func signedBy(token, method string, query url.Values) bool {
	parts := []string{query.Get("path"), "read", query.Get("username"), token}
	if method == http.MethodPost {
		parts[1] = "write"
	}
	if query.Has("signature_expiration") {
		parts = append(parts, query.Get("signature_expiration"))
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	// A '+' that nobody escaped arrives as a space.
	return token != "" && equal(strings.ReplaceAll(query.Get("signature"), " ", "+"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
}
