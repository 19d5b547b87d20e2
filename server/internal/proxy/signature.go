package proxy

import (
	"crypto/sha256"
	"crypto/subtle"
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

// signatureOf returns a check of whether a token made the signature of a file URL. That
// costs one hash, since a URL which names no sandbox has to be tried against each.
func signatureOf(method string, query url.Values) (madeBy func(token string) bool) {
	access, expiry := ":read:", ""
	if method == http.MethodPost {
		access = ":write:"
	}
	if query.Has("signature_expiration") {
		expiry = ":" + query.Get("signature_expiration")
	}
	// A '+' that nobody escaped arrives as a space.
	text, versioned := strings.CutPrefix(strings.ReplaceAll(query.Get("signature"), " ", "+"), "v1_")
	signature, err := base64.RawStdEncoding.DecodeString(text)
	signed := []byte(query.Get("path") + access + query.Get("username") + ":")
	known := len(signed)
	return func(token string) bool {
		signed = append(append(signed[:known], token...), expiry...)
		sum := sha256.Sum256(signed)
		return versioned && err == nil && token != "" && subtle.ConstantTimeCompare(signature, sum[:]) == 1
	}
}
