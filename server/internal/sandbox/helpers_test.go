package sandbox_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/internal/sandbox"
	"aenv/server/internal/sandbox/sandboxtest"
)

func start(t testing.TB, n *sandboxtest.Node) *sandboxtest.Process {
	t.Helper()
	p, err := n.Start(t.Context())
	require.NoError(t, err)
	return p
}

// tell has a guest remember a text, unless that is empty, and returns what it then remembers.
func tell(ctx context.Context, m *sandbox.Manager, id, text string) (string, error) {
	request := httptest.NewRequestWithContext(ctx, http.MethodPut, "/", strings.NewReader(text))
	if text == "" {
		request.Method = http.MethodGet
	}
	var got []byte
	failure := errors.New("it has no machine")
	err := m.Reach(ctx, id, true, func(vm sandbox.Machine) {
		if vm != nil {
			var resp *http.Response
			if resp, failure = vm.RoundTrip(request); failure == nil {
				defer resp.Body.Close()
				got, failure = io.ReadAll(resp.Body)
			}
		}
	})
	return string(got), errors.Join(err, failure)
}

// rig is one node under a fake clock. Its methods fail the test on an error.
type rig struct {
	*sandboxtest.Process
	*sandbox.Manager
	t   testing.TB
	ctx context.Context
}

func withRig(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t, sandboxtest.NewWorld(1).NewNode())) })
}

func newRig(t testing.TB, n *sandboxtest.Node) *rig {
	r := &rig{t: t, ctx: t.Context()}
	r.startOn(n)
	t.Cleanup(func() {
		r.Stop()
		require.Empty(t, n.Broken())
	})
	return r
}

func (r *rig) startOn(n *sandboxtest.Node) {
	r.Process = start(r.t, n)
	r.Manager = r.Sandboxes
}

func (r *rig) restartAfter(down time.Duration) {
	r.Stop()
	time.Sleep(down)
	r.startOn(r.Node)
}

func (r *rig) create(timeout time.Duration, text string) string {
	r.t.Helper()
	record, err := r.Create(r.ctx, sandbox.Spec{Settings: sandbox.Settings{Template: "base"}, Timeout: timeout})
	require.NoError(r.t, err)
	r.tell(record.ID, text)
	return record.ID
}

func (r *rig) tell(id, text string) string {
	r.t.Helper()
	got, err := tell(r.ctx, r.Manager, id, text)
	require.NoError(r.t, err)
	return got
}

func (r *rig) get(id string) sandbox.Record {
	r.t.Helper()
	record, err := r.Get(id)
	require.NoError(r.t, err)
	return record
}

func (r *rig) connect(id string) error {
	_, _, err := r.Connect(r.ctx, id, sandbox.ConnectOptions{Timeout: time.Minute})
	return err
}

func (r *rig) pause(id string) {
	r.t.Helper()
	require.NoError(r.t, r.Pause(r.ctx, id, sandbox.PauseOptions{}))
}

func (r *rig) checkpoint(id string) {
	r.t.Helper()
	_, err := r.Checkpoint(r.ctx, id, "", false)
	require.NoError(r.t, err)
}
