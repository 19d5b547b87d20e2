// Package store defines what the repository needs of its storage: moving bytes
// under keys. Commit order, names and collection are written once above it.
package store

import (
	"context"
	"errors"
	"iter"
	"time"
)

var (
	// ErrNotFound means that the key is certainly absent. A time-out or a
	// refusal is never reported as absence.
	ErrNotFound = errors.New("not found")
	// ErrExists means that Create lost to another writer.
	ErrExists = errors.New("already exists")
)

// Store holds objects under slash-separated keys. No key is a directory of
// another, and no part of a key is empty or starts with a dot. A write is
// atomic, and durable and visible to every reader on return. Methods may run
// concurrently, and keep no buffer that they were given.
type Store interface {
	// Put writes an object, replacing any other under that key.
	Put(ctx context.Context, key string, data []byte) error
	// Create writes an object unless the key is taken, and else returns
	// ErrExists. Of racing callers exactly one wins. A retried request can
	// report ErrExists for the caller's own write.
	Create(ctx context.Context, key string, data []byte) error
	// Get returns length bytes from offset, and fewer only where the object
	// ends. A negative offset counts from the end, and stops at the start.
	Get(ctx context.Context, key string, offset, length int64) ([]byte, error)
	// List yields the objects whose keys start with prefix and sort after the
	// key after, in byte order. It ends at the first error.
	List(ctx context.Context, prefix, after string) iter.Seq2[Object, error]
	// Delete removes an object. An absent one is no error.
	Delete(ctx context.Context, key string) error
	// String says where the store is, without credentials.
	String() string
}

type coldKey struct{}

// Cold returns a context for writes that will not soon be read back, so that a
// store need not leave them in the host's memory.
func Cold(ctx context.Context) context.Context { return context.WithValue(ctx, coldKey{}, true) }

// IsCold reports whether a context comes from Cold.
func IsCold(ctx context.Context) bool { return ctx.Value(coldKey{}) != nil }

// Object is one entry of a listing.
type Object struct {
	Key      string
	Size     int64
	Modified time.Time // on the store's clock
}
