// Package replay keeps the replies to requests that carry an idempotency key.
package replay

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"
)

const (
	// Lifetime is how long a key is remembered at least.
	Lifetime      = 24 * time.Hour
	sweepInterval = time.Hour
	entryVersion  = 1
)

// Why a repeat gets no reply.
var (
	ErrMismatch = errors.New("this idempotency key was used for a different request")
	ErrPending  = errors.New("the first request with this idempotency key is still in progress")
	ErrLost     = errors.New("the node stopped during the first request with this idempotency key, which may have taken effect")
)

// Log is a directory with one file for each key. It outlives the process.
type Log struct {
	dir     string
	pending sync.Map // of paths, to the digests of their requests
}

type entry struct {
	Version int             `json:"version"`
	Request string          `json:"request"`
	Reply   json.RawMessage `json:"reply,omitempty"` // absent until the request has ended
}

// Open returns the log in dir, which no other process may use.
func Open(dir string) (*Log, error) { return &Log{dir: dir}, os.MkdirAll(dir, 0o700) }

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// Once calls do for the first request with a key, and gives later ones the same
// reply. If do fails, the key is free again.
func Once[T any](l *Log, key string, request []byte, do func() (T, error)) (reply T, err error) {
	path, e := filepath.Join(l.dir, digest([]byte(key))), entry{Version: entryVersion, Request: digest(request)}
	if other, taken := l.pending.LoadOrStore(path, e.Request); taken {
		// The holder may itself be only a repeat.
		if reply, err = recall[T](path, e.Request); err == nil || errors.Is(err, ErrMismatch) {
			return reply, err
		} else if other != e.Request {
			return reply, ErrMismatch
		}
		return reply, ErrPending
	}
	defer l.pending.Delete(path)
	if reply, err = recall[T](path, e.Request); !errors.Is(err, fs.ErrNotExist) {
		return reply, err
	}
	if err := e.save(path); err != nil {
		return reply, err
	}
	if reply, err = do(); err != nil {
		_ = os.Remove(path) // else a repeat learns that the outcome is lost
		return reply, err
	}
	if e.Reply, err = json.Marshal(reply); err == nil {
		_ = e.save(path) // likewise; this caller must still get its reply
	}
	return reply, err
}

func recall[T any](path, request string) (reply T, err error) {
	data, err := os.ReadFile(path)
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

func (e entry) save(path string) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Expire forgets old keys, now and then, until ctx ends.
func (l *Log) Expire(ctx context.Context) {
	for {
		l.forgetBefore(time.Now().Add(-Lifetime))
		select {
		case <-time.After(sweepInterval):
		case <-ctx.Done():
			return
		}
	}
}

// forgetBefore leaves what it cannot remove to the next call.
func (l *Log) forgetBefore(limit time.Time) {
	entries, _ := os.ReadDir(l.dir)
	for _, file := range entries {
		if info, err := file.Info(); err == nil && info.ModTime().Before(limit) {
			_ = os.Remove(filepath.Join(l.dir, file.Name()))
		}
	}
}
