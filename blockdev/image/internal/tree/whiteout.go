package tree

import (
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// isMarker reports whether p is a whiteout or lies below one.
func isMarker(p string) bool {
	return strings.HasPrefix(p, whiteoutPrefix) || strings.Contains(p, "/"+whiteoutPrefix)
}

// applyWhiteouts removes what a layer's markers hide, from the root downwards.
func (t *Tree) applyWhiteouts(entries []Entry) error {
	var markers []string
	for _, e := range entries {
		if strings.HasPrefix(path.Base(e.Path), whiteoutPrefix) {
			markers = append(markers, e.Path)
		}
	}
	if len(markers) == 0 {
		return nil
	}
	slices.SortStableFunc(markers, func(a, b string) int {
		return cmp.Compare(strings.Count(a, "/"), strings.Count(b, "/"))
	})
	t.dropReplacedSymlinks(entries)
	for _, marker := range markers {
		if err := t.hide(marker); err != nil {
			return entryError(marker, err)
		}
	}
	return nil
}

// dropReplacedSymlinks removes the symlinks that a layer turns into
// directories, so that markers in those directories do not act on the old targets.
func (t *Tree) dropReplacedSymlinks(entries []Entry) {
	for _, e := range entries {
		if e.Type != Directory {
			continue
		}
		// Only a path of real directories is sure to mean the same once the layer is applied.
		dir := t.Root
		for rest := e.Path; dir != nil && rest != ""; {
			var name string
			name, rest, _ = strings.Cut(rest, "/")
			n := dir.Children[name]
			if rest == "" && n != nil && n.Type == Symlink {
				delete(dir.Children, name)
			}
			dir = n
		}
	}
}

func (t *Tree) hide(marker string) error {
	parent, name := path.Split(marker)
	hidden := strings.TrimPrefix(name, whiteoutPrefix)
	if hidden == "" || hidden == "." || hidden == ".." {
		return errors.New("whiteout names no file")
	}
	dir, err := t.resolve(parent, false)
	switch {
	case dir == nil:
	case name == opaqueMarker:
		dir.Children = nil
	default:
		delete(dir.Children, hidden)
	}
	return err
}
