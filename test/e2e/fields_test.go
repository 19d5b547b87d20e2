package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

func TestAForksChildrenHaveTheirOwnValues(t *testing.T) {
	t.Parallel()
	type pairs = map[string]string
	n := sharedNode(t)
	source := n.createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, Metadata: pairs{"task": "fields"}, EnvVars: pairs{"A": "source", "B": "source"}})
	common := api.Variation{Metadata: pairs{"arm": "common"}, EnvVars: pairs{"B": "common", "C": "common"}, AllowInternetAccess: new(false)}
	each := []api.Variation{{}, {Metadata: pairs{"arm": "own"}, EnvVars: pairs{"C": "own"}, AllowInternetAccess: new(true)}}
	has := func(b *box, env string, metadata pairs, internet *bool) {
		t.Helper()
		info := b.info()
		require.Equal(t, []any{env, metadata, internet}, []any{b.run("echo $A $B $C"), info.Metadata, info.AllowInternetAccess})
	}

	children := n.children(t)(n.ForkWith(t.Context(), source.SandboxID, api.VariedFork{Fork: api.Fork{Timeout: anHour}, Variation: common, Children: each}))
	require.Len(t, children, 2)
	has(children[0], "source common common", pairs{"task": "fields", "arm": "common"}, new(false))
	has(children[1], "source common own", pairs{"task": "fields", "arm": "own"}, new(true))
	has(source, "source source", pairs{"task": "fields"}, nil)

	request := api.NewSandbox{Timeout: anHour, Metadata: common.Metadata, EnvVars: common.EnvVars, AllowInternetAccess: new(false)}
	children = n.children(t)(n.ForkSnapshot(t.Context(), "base", api.SnapshotFork{NewSandbox: request, Children: each}))
	require.Len(t, children, 2)
	has(children[0], "common common", pairs{"arm": "common"}, new(false))
	has(children[1], "common own", pairs{"arm": "own"}, new(true))
}
