package replay

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/internal/records"
)

func TestOnce(t *testing.T) {
	db, err := records.Open(t.TempDir())
	require.NoError(t, err)
	defer db.Close()
	calls, open := 0, func() *Log { return &Log{Table: db.Replies} }
	count := func() (int, error) { calls++; return calls, t.Context().Err() }
	expect := func(l *Log, key, request string, want int, wantErr error) {
		t.Helper()
		got, err := Once(l, key, []byte(request), count)
		require.ErrorIs(t, err, wantErr)
		require.Equal(t, want, got)
	}
	l := open()
	expect(l, "a", "x", 1, nil)
	expect(l, "a", "x", 1, nil)
	expect(l, "a", "y", 0, ErrMismatch)
	expect(open(), "a", "x", 1, nil)

	failure := errors.New("no")
	_, err = Once(l, "../b", []byte("x"), func() (int, error) {
		expect(l, "../b", "x", 0, ErrPending)
		expect(l, "../b", "y", 0, ErrMismatch)
		expect(open(), "../b", "x", 0, ErrLost) // as after a crash here
		return 0, failure
	})
	require.ErrorIs(t, err, failure)
	expect(l, "../b", "y", 2, nil)

	require.NoError(t, l.Table.DeleteBefore(time.Now().Add(-Lifetime)))
	expect(l, "a", "x", 1, nil)
	require.NoError(t, l.Table.DeleteBefore(time.Now().Add(time.Second)))
	expect(l, "a", "x", 3, nil)
}
