// Package storetest is the conformance suite for implementations of store.Store.
package storetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo/store"
)

// Run checks every promise of store.Store. Each case calls factory for a new,
// empty store.
func Run(t *testing.T, factory func(t *testing.T) store.Store) {
	for _, c := range []struct {
		name string
		run  func(*testing.T, store.Store)
	}{
		{"Empty", empty},
		{"RoundTrip", roundTrip},
		{"Ranges", ranges},
		{"CreateKeepsTheFirst", createKeepsTheFirst},
		{"CreateHasOneWinner", createHasOneWinner},
		{"PutIsAtomic", putIsAtomic},
		{"Delete", deleteOne},
		{"DeleteBesideWriters", deleteBesideWriters},
		{"ListMatchesModel", listMatchesModel},
		{"ListOfMany", listOfMany},
		{"ListWhileDeleting", listWhileDeleting},
		{"InvalidKeys", invalidKeys},
		{"Cancelled", cancelled},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(t, factory(t)) })
	}
}

func get(t *testing.T, s store.Store, key string) string {
	t.Helper()
	data, err := s.Get(t.Context(), key, 0, math.MaxInt64)
	require.NoError(t, err)
	return string(data)
}

func put(t *testing.T, s store.Store, keys ...string) {
	t.Helper()
	for _, key := range keys {
		require.NoError(t, s.Put(t.Context(), key, []byte(key)))
	}
}

func list(t *testing.T, s store.Store, prefix, after string) (keys []string) {
	t.Helper()
	for o, err := range s.List(t.Context(), prefix, after) {
		require.NoError(t, err)
		keys = append(keys, o.Key)
	}
	return keys
}

func empty(t *testing.T, s store.Store) {
	_, err := s.Get(t.Context(), "a/b", 0, 1)
	require.ErrorIs(t, err, store.ErrNotFound)
	require.NoError(t, s.Delete(t.Context(), "a/b"))
	require.Empty(t, list(t, s, "", ""))
	require.Empty(t, list(t, s, "a/", ""))
	require.NotEmpty(t, s.String())
}

func roundTrip(t *testing.T, s store.Store) {
	const key = "a/b c/d+e%2F@f:g=é"
	for _, size := range []int{1, 17 << 20, 0, 4096} {
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		want := string(data)
		require.NoError(t, s.Put(t.Context(), key, data))
		clear(data) // the store may not keep the buffer
		require.True(t, want == get(t, s, key), "%d bytes came back changed", size)
		require.Equal(t, []string{key}, list(t, s, "", ""))
		for o, err := range s.List(t.Context(), key, "") {
			require.NoError(t, err)
			require.EqualValues(t, size, o.Size)
			require.WithinDuration(t, time.Now(), o.Modified, time.Hour)
		}
	}
	for _, other := range []string{"a", "a/b c", key + "/below"} {
		_, err := s.Get(t.Context(), other, 0, 1)
		require.ErrorIs(t, err, store.ErrNotFound, other)
	}
}

func ranges(t *testing.T, s store.Store) {
	put(t, s, "0123456789")
	for _, c := range []struct {
		offset, length int64
		want           string
	}{
		{0, 10, "0123456789"}, {2, 3, "234"}, {8, 5, "89"}, {3, 0, ""}, {10, 1, ""}, {99, 1, ""},
		{-3, 3, "789"}, {-3, 2, "78"}, {-3, 9, "789"}, {-99, 4, "0123"}, {-99, 99, "0123456789"},
		{7, math.MaxInt64, "789"}, {math.MaxInt64, 1, ""}, {math.MinInt64, 2, "01"}, {-3, 0, ""}, {-10, 10, "0123456789"},
	} {
		data, err := s.Get(t.Context(), "0123456789", c.offset, c.length)
		require.NoError(t, err, "%+v", c)
		require.Equal(t, c.want, string(data), "%+v", c)
	}
	require.NoError(t, s.Put(t.Context(), "empty", nil))
	for _, offset := range []int64{0, 5, -5} {
		for _, length := range []int64{0, 3} {
			data, err := s.Get(t.Context(), "empty", offset, length)
			require.NoError(t, err)
			require.Empty(t, data)
			_, err = s.Get(t.Context(), "absent", offset, length)
			require.ErrorIs(t, err, store.ErrNotFound)
		}
	}
}

func createKeepsTheFirst(t *testing.T, s store.Store) {
	require.NoError(t, s.Create(t.Context(), "a/b", []byte("first")))
	require.ErrorIs(t, s.Create(t.Context(), "a/b", []byte("second")), store.ErrExists)
	require.Equal(t, "first", get(t, s, "a/b"))
	require.NoError(t, s.Delete(t.Context(), "a/b"))
	require.NoError(t, s.Create(t.Context(), "a/b", []byte("third")))
	require.Equal(t, "third", get(t, s, "a/b"))
}

func createHasOneWinner(t *testing.T, s store.Store) {
	for round := range 10 {
		key := fmt.Sprintf("race/%d/key", round)
		winners := make(chan string, 8)
		var g errgroup.Group
		for i := range cap(winners) {
			g.Go(func() error {
				err := s.Create(t.Context(), key, fmt.Append(nil, i))
				if err == nil {
					winners <- fmt.Sprint(i)
				} else if !errors.Is(err, store.ErrExists) {
					return err
				}
				return nil
			})
		}
		require.NoError(t, g.Wait())
		require.Len(t, winners, 1)
		require.Equal(t, <-winners, get(t, s, key))
	}
}

func putIsAtomic(t *testing.T, s store.Store) {
	const size = 256 << 10
	require.NoError(t, s.Put(t.Context(), "key", make([]byte, size)))
	var g errgroup.Group
	for i := range byte(4) {
		g.Go(func() error {
			for range 10 {
				if err := s.Put(t.Context(), "key", bytes.Repeat([]byte{i}, size)); err != nil {
					return err
				}
				data, err := s.Get(t.Context(), "key", 0, size+1)
				if err != nil {
					return err
				}
				if len(data) != size || bytes.Count(data, data[:1]) != size {
					return fmt.Errorf("read a torn object of %d bytes", len(data))
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
}

func deleteOne(t *testing.T, s store.Store) {
	put(t, s, "a/b/c", "a/b/d")
	require.NoError(t, s.Delete(t.Context(), "a/b"), "a prefix is an absent key")
	require.NoError(t, s.Delete(t.Context(), "a/b/c"))
	_, err := s.Get(t.Context(), "a/b/c", 0, 1)
	require.ErrorIs(t, err, store.ErrNotFound)
	require.Equal(t, []string{"a/b/d"}, list(t, s, "", ""))
	require.NoError(t, s.Delete(t.Context(), "a/b/d"))
	put(t, s, "a")
	require.Equal(t, []string{"a"}, list(t, s, "", ""))
}

func deleteBesideWriters(t *testing.T, s store.Store) {
	var g errgroup.Group
	for i := range 4 {
		g.Go(func() error {
			key := fmt.Sprintf("a/b/c/%d", i)
			for range 50 {
				if err := s.Create(t.Context(), key, []byte(key)); err != nil {
					return err
				}
				if _, err := s.Get(t.Context(), key, 0, 1); err != nil {
					return err
				}
				if err := s.Delete(t.Context(), key); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
	require.Empty(t, list(t, s, "", ""))
}

func listMatchesModel(t *testing.T, s store.Store) {
	// '-' and '.' sort before the slash, and '0' right after it.
	keys := []string{"a-", "a-b/c", "a.b", "a/a", "a/b-", "a/b/c", "a/b/d/e", "a/b0", "a0", "ab/c", "Z", "é/x"}
	put(t, s, keys...)
	slices.Sort(keys)
	bounds := append([]string{"", "a", "a/", "a/b", "a/b/", "a/b/d", "a/a/", "a//", "../", "/", "b", "ü"}, keys...)
	for _, prefix := range bounds {
		for _, after := range bounds {
			var want []string
			for _, key := range keys {
				if strings.HasPrefix(key, prefix) && key > after {
					want = append(want, key)
				}
			}
			require.Equal(t, want, list(t, s, prefix, after), "prefix %q after %q", prefix, after)
		}
	}
	var paged []string
	for after := ""; len(paged) < len(keys); paged = append(paged, after) {
		for o, err := range s.List(t.Context(), "", after) {
			require.NoError(t, err)
			after = o.Key
			break
		}
	}
	require.Equal(t, keys, paged)
}

func listOfMany(t *testing.T, s store.Store) {
	var keys []string
	for i := range 40 {
		keys = append(keys, fmt.Sprintf("a/%d/<%d> & %%+", i/10, i%10))
	}
	put(t, s, keys...)
	require.Equal(t, keys, list(t, s, "", ""))
	require.Equal(t, keys[4:], list(t, s, "a/", keys[3]))
}

func listWhileDeleting(t *testing.T, s store.Store) {
	put(t, s, "a/1", "a/2", "b/1", "c/1")
	var last string
	for o, err := range s.List(t.Context(), "", "") {
		require.NoError(t, err)
		require.NoError(t, errors.Join(s.Delete(t.Context(), "a/2"), s.Delete(t.Context(), "b/1")))
		last = o.Key
	}
	require.Equal(t, "c/1", last)
}

func invalidKeys(t *testing.T, s store.Store) {
	for _, key := range []string{"", "/a", "a/", "a//b", ".", "..", "../a", "a/../b", ".a", "a/.b"} {
		require.Error(t, s.Put(t.Context(), key, nil), key)
		require.Error(t, s.Create(t.Context(), key, nil), key)
		require.Error(t, s.Delete(t.Context(), key), key)
		_, err := s.Get(t.Context(), key, 0, 1)
		require.Error(t, err, key)
	}
	require.Empty(t, list(t, s, "", ""))
}

func cancelled(t *testing.T, s store.Store) {
	put(t, s, "a")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, s.Put(ctx, "b", nil), context.Canceled)
	require.ErrorIs(t, s.Create(ctx, "b", nil), context.Canceled)
	require.ErrorIs(t, s.Delete(ctx, "a"), context.Canceled)
	_, err := s.Get(ctx, "b", 0, 1)
	require.ErrorIs(t, err, context.Canceled)
	require.NotErrorIs(t, err, store.ErrNotFound)
	var errs []error
	for _, err := range s.List(ctx, "", "") {
		errs = append(errs, err)
	}
	require.Len(t, errs, 1)
	require.ErrorIs(t, errs[0], context.Canceled)
	require.Equal(t, []string{"a"}, list(t, s, "", ""))
}
