package oss

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"aenv/internal/wait"
	"aenv/repo/store"
)

const (
	firstBackoff = 25 * time.Millisecond
	maxBackoff   = 5 * time.Second
	// deniedAttempts is for MinIO, which can deny a write while a delete removes
	// the directory that it goes into.
	deniedAttempts = 3
)

// final marks an error that another attempt cannot mend.
type final struct{ error }

func (e final) Unwrap() error { return e.error }

// do calls attempt until it succeeds, fails for good or has been tried enough.
func (s *Store) do(ctx context.Context, verb, key string, attempt func() error) error {
	err := wait.Retry(ctx, firstBackoff, maxBackoff, func(n int) error {
		err := ctx.Err()
		if err == nil {
			err = s.findCredentials(ctx)
		}
		if err == nil {
			err = attempt()
		}
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return wait.Final(ctx.Err())
		case n < min(deniedAttempts, s.attempts) && replyOf(err).code == "AccessDenied":
		case !temporary(err) || s.attempts == 1:
			return wait.Final(s.explain(ctx, err))
		case n == s.attempts:
			return wait.Final(fmt.Errorf("gave up after %d attempts: %w", n, s.explain(ctx, err)))
		}
		return err
	})
	if err != nil {
		return s.failed(verb, key, cmp.Or(ctx.Err(), err))
	}
	return nil
}

func (s *Store) failed(verb, key string, err error) error {
	if key == "" {
		return fmt.Errorf("%s %s: %w", verb, s, err)
	}
	return fmt.Errorf("%s %s in %s: %w", verb, key, s, err)
}

// temporary is true of any broken exchange, and of answers that ask for another.
func temporary(err error) bool {
	_, isFinal := errors.AsType[final](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	dns, isDNS := errors.AsType[*net.DNSError](err)
	if isFinal || untrusted || notTLS || isDNS && dns.IsNotFound || errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrExists) {
		return false
	}
	r := replyOf(err)
	switch r.code {
	case "RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch", "SlowDown":
		return true
	}
	switch r.status {
	case http.StatusRequestTimeout, http.StatusConflict, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusInsufficientStorage:
		return false
	}
	return r.status < http.StatusMultipleChoices || r.status >= http.StatusInternalServerError
}
