// Package test checks rules that hold for the whole module.
package test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// trees lists the top-level packages, lowest first.
var trees = []string{"internal", "repo", "p2p", "cache", "blockdev", "runtime", "server", "bench", "cmd", "deploy", "test"}

func TestImportsPointDown(t *testing.T) {
	root, crossings := os.DirFS(".."), 0
	err := fs.WalkDir(root, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		tree, _, _ := strings.Cut(path, "/")
		require.Contains(t, trees, tree, path)
		file, err := parser.ParseFile(token.NewFileSet(), "../"+path, nil, parser.ImportsOnly)
		require.NoError(t, err)
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "aenv/")
			if other, _, _ := strings.Cut(imported, "/"); ours && other != tree {
				crossings++
				require.Less(t, slices.Index(trees, other), slices.Index(trees, tree), "%s imports %s", path, imported)
				require.False(t, tree == "runtime" && other != "internal", "a runtime knows nothing of storage, yet %s imports %s", path, imported)
			}
		}
		return nil
	})
	require.NoError(t, err)
	require.Positive(t, crossings)
}
