// Package replay keeps the replies to requests that carry an idempotency key.
package replay

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"aenv/internal/wait"
	"aenv/server/internal/records"
)

const (
	// Lifetime is how long a key is remembered at least.
	Lifetime      = 24 * time.Hour
	sweepInterval = time.Minute
	entryVersion  = 1
)

// Why a repeat gets no reply.
var (
	ErrMismatch = errors.New("this idempotency key was used for a different request")
	ErrPending  = errors.New("the first request with this idempotency key is still in progress")
	ErrLost     = errors.New("the node stopped during the first request with this idempotency key, which may have taken effect")
)

// Log outlives the process.
type Log struct {
	Table   records.Table
	pending sync.Map // of the digests of keys, to those of their requests
}

type entry struct {
	Version int             `json:"version"`
	Request string          `json:"request"`
	Reply   json.RawMessage `json:"reply,omitempty"` // absent until the request has ended
}

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// Once calls do for the first request with a key, and gives later ones the same
// reply. If do fails, the key is free again.
func Once[T any](l *Log, key string, request []byte, do func() (T, error)) (reply T, err error) {
	key, e := digest([]byte(key)), entry{Version: entryVersion, Request: digest(request)}
	if other, taken := l.pending.LoadOrStore(key, e.Request); taken {
		// The holder may itself be only a repeat.
		if reply, err = recall[T](l, key, e.Request); err == nil || errors.Is(err, ErrMismatch) {
			return reply, err
		} else if other != e.Request {
			return reply, ErrMismatch
		}
		return reply, ErrPending
	}
	defer l.pending.Delete(key)
	if reply, err = recall[T](l, key, e.Request); !errors.Is(err, fs.ErrNotExist) {
		return reply, err
	}
	if err := l.save(key, e); err != nil {
		return reply, err
	}
	if reply, err = do(); err != nil {
		_ = l.Table.Delete(key) // else a repeat learns that the outcome is lost
		return reply, err
	}
	if e.Reply, err = json.Marshal(reply); err == nil {
		_ = l.save(key, e) // likewise; this caller must still get its reply
	}
	return reply, err
}

func recall[T any](l *Log, key, request string) (reply T, err error) {
	data, err := l.Table.Get(key)
	if err != nil {
		return reply, err
	}
	var e entry
	switch {
	case json.Unmarshal(data, &e) != nil || e.Version != entryVersion:
		return reply, ErrLost
	case e.Request != request:
		return reply, ErrMismatch
	case e.Reply == nil:
		return reply, ErrLost
	}
	return reply, json.Unmarshal(e.Reply, &reply)
}

func (l *Log) save(key string, e entry) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	return l.Table.Put(key, data)
}

// Expire forgets old keys, now and then, until ctx ends.
func (l *Log) Expire(ctx context.Context) {
	for ; ctx.Err() == nil; wait.For(ctx, sweepInterval) {
		_ = l.Table.DeleteBefore(time.Now().Add(-Lifetime)) // or else the next time
	}
}
