package oss

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"aenv/repo/store"
)

// cleanUpTimeout bounds the removal of a probe's object after its caller has left.
const cleanUpTimeout = 5 * time.Second

// Probe finds out how the service can create an object only if it is absent,
// and says so in a few words. It fails if there is no way, unless the location
// has single_writer=true. It writes an empty object and deletes it, until one
// call has succeeded.
func (s *Store) Probe(ctx context.Context) (string, error) {
	m, err := s.probed(ctx)
	switch {
	case err != nil:
		return "", err
	case m == checkThenPut:
		return "none, so only one process at a time may write", nil
	}
	return m.header, nil
}

func (s *Store) probed(ctx context.Context) (_ *method, err error) {
	if err := s.probing.take(ctx); err != nil {
		return nil, err
	}
	defer s.probing.release()
	if s.method == nil {
		s.method, err = s.chooseMethod(ctx)
	}
	return s.method, err
}

func (s *Store) chooseMethod(ctx context.Context) (*method, error) {
	var flaws []string
	for _, m := range methods {
		key := ".probe-" + rand.Text() // the dot hides it from List
		flaw, err := s.try(ctx, m, key)
		if cleanErr := s.cleanUp(ctx, key); err == nil {
			err = cleanErr
		}
		if err != nil {
			return nil, fmt.Errorf("probe conditional writes: %w", err)
		}
		if flaw == "" {
			return m, nil
		}
		flaws = append(flaws, flaw+" "+m.header)
	}
	if s.singleWriter {
		return checkThenPut, nil
	}
	return nil, fmt.Errorf("%s has no conditional writes (it %s), so two writers could overwrite each other's names; "+
		"if only one process at a time will write, add single_writer=true to the location", s, strings.Join(flaws, " and "))
}

// try creates key twice, and says what the service does wrong, if anything.
func (s *Store) try(ctx context.Context, m *method, key string) (flaw string, err error) {
	err = s.createWith(ctx, m, key, nil)
	r := replyOf(err)
	unsupported := r.status == http.StatusNotImplemented || r.status == http.StatusBadRequest && !temporary(err) && s.diagnose(r) == ""
	if unsupported || r.noSuchKey() || errors.Is(err, store.ErrExists) {
		return "refuses", nil
	} else if err != nil {
		return "", err
	}
	switch err := s.createWith(ctx, m, key, nil); {
	case err == nil:
		return "ignores", nil
	case !errors.Is(err, store.ErrExists):
		return "", err
	}
	return "", nil
}

// cleanUp deletes key even if ctx ends.
func (s *Store) cleanUp(ctx context.Context, key string) error {
	lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(cleanUpTimeout, cancel) })()
	return s.delete(lasting, key)
}
