package files

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/git-pkgs/gitignore"
)

// One walk reads at most so much of ignore files, and keeps so much of the names in git's indexes.
const maxPatterns, maxTracked = 1 << 20, 64 << 20

// ignorer knows what `git add --all` would leave out: what the rules of the last tree match, unless
// the index of either tree has it.
type ignorer struct {
	trees             []*Tree
	repositories      map[string]*repository // by each directory in them
	patterns, tracked int
}

// repository is the rules that have been met so far below one .git, or outside any.
type repository struct {
	top     string // ends in a slash
	rules   *gitignore.Matcher
	tracked []string // sorted
}

func (g *ignorer) ignores(ctx context.Context, f *File) (bool, error) {
	r, err := g.repositoryOf(ctx, path.Dir(f.Path))
	if err != nil {
		return false, err
	}
	name := strings.TrimPrefix(path.Clean(f.Path), r.top)
	if !r.rules.MatchPath(name, f.Type == Directory) {
		return false, nil
	}
	_, tracked := slices.BinarySearch(r.tracked, name)
	below, _ := slices.BinarySearch(r.tracked, name+"/")
	return !tracked && (below == len(r.tracked) || !strings.HasPrefix(r.tracked[below], name+"/")), nil
}

func (g *ignorer) repositoryOf(ctx context.Context, dir string) (r *repository, err error) {
	if r = g.repositories[dir]; r != nil {
		return r, nil
	}
	last, prefix := g.trees[len(g.trees)-1], strings.TrimSuffix(dir, "/")+"/"
	if _, absent := last.find(ctx, prefix+".git", false); absent == nil || dir == "/" {
		r, err = g.open(ctx, prefix)
	} else {
		r, err = g.repositoryOf(ctx, path.Dir(dir))
	}
	if err != nil {
		return nil, err
	}
	g.repositories[dir] = r
	return r, g.learn(ctx, r, prefix+".gitignore", strings.TrimSuffix(prefix[len(r.top):], "/"))
}

func (g *ignorer) open(ctx context.Context, top string) (*repository, error) {
	r := &repository{top: top, rules: gitignore.New("")}
	for _, tree := range g.trees {
		index, err := readSmall(ctx, tree, top+".git/index", maxTracked-g.tracked)
		if err != nil {
			return nil, err
		}
		g.tracked += len(index)
		if r.tracked, err = g.appendTracked(r.tracked, index); err != nil {
			return nil, at(top+".git/index", err)
		}
	}
	slices.Sort(r.tracked)
	return r, g.learn(ctx, r, top+".git/info/exclude", "")
}

func (g *ignorer) learn(ctx context.Context, r *repository, file, dir string) error {
	text, err := readSmall(ctx, g.trees[len(g.trees)-1], file, maxPatterns-g.patterns)
	if g.patterns += len(text); len(text) > 0 {
		r.rules.AddPatterns(bytes.TrimPrefix(text, []byte("\uFEFF")), dir)
	}
	return err
}

// readSmall returns nothing for what is no regular file, as git follows no link to these.
func readSmall(ctx context.Context, t *Tree, path string, limit int) ([]byte, error) {
	f, err := t.find(ctx, path, false)
	switch {
	case errors.Is(err, fs.ErrNotExist) || err == nil && f.Type != Regular:
		return nil, nil
	case err != nil:
		return nil, err
	case f.Size > int64(limit):
		return nil, at(path, errGitLimit)
	}
	r, err := f.Read(ctx)
	if err != nil {
		return nil, err
	}
	data := make([]byte, f.Size)
	_, err = io.ReadFull(r, data)
	return data, at(path, err)
}

var (
	errGitLimit = fmt.Errorf("%w: ignore files may come to %d MiB, and git's indexes with their names to %d", ErrLimit, maxPatterns>>20, maxTracked>>20)
	errIndex    = fmt.Errorf("%w: it is no index of version 2 to 4 with SHA-1", ErrInvalid)
)

// appendTracked adds the names in an index, whose format is in gitformat-index(5).
func (g *ignorer) appendTracked(names []string, index []byte) ([]string, error) {
	const header, fixed, extended, checksum = 12, 62, 0x40, 20
	if len(index) == 0 {
		return names, nil
	} else if len(index) < header+checksum || string(index[:7]) != "DIRC\x00\x00\x00" || index[7] < 2 || index[7] > 4 {
		return nil, errIndex
	}
	name, rest, compressed := "", index[header:], index[7] == 4
	for range binary.BigEndian.Uint32(index[8:]) {
		if len(rest) < fixed+checksum {
			return nil, errIndex
		}
		start, dropped := fixed, len(name)
		if rest[fixed-2]&extended != 0 {
			start += 2
		}
		if compressed { // the name begins as the last one does, less so many bytes
			dropped = -1
			for more := true; more && dropped <= len(name); start++ {
				dropped, more = (dropped+1)<<7|int(rest[start]&0x7f), rest[start]&0x80 != 0
			}
		}
		length := bytes.IndexByte(rest[start:], 0)
		end := start + length + 1
		if !compressed {
			end = (end + 7) &^ 7
		}
		if length < 0 || dropped > len(name) || end > len(rest) {
			return nil, errIndex
		}
		name, rest = name[:len(name)-dropped]+string(rest[start:start+length]), rest[end:]
		if g.tracked += len(name); g.tracked > maxTracked {
			return nil, errGitLimit
		}
		names = append(names, name)
	}
	return names, nil
}
