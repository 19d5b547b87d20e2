// Package buildcontext packs the local files of a build, by Docker's rules.
package buildcontext

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"github.com/tonistiigi/fsutil"
	"github.com/tonistiigi/fsutil/types"

	"aenv/internal/textfile"
)

// Context is a directory, less what its ignore file names. Nothing outside it is read.
type Context struct {
	files   fsutil.FS
	ignored []string
}

// Open reads DOCKERFILE.dockerignore, or else dir's .dockerignore.
func Open(dir, dockerfile string) (*Context, error) {
	files, err := fsutil.NewFS(dir)
	if err != nil {
		return nil, fmt.Errorf("the context %s: %w", dir, err)
	}
	var name, text string
	for _, name = range []string{dockerfile + ".dockerignore", filepath.Join(dir, ".dockerignore")} {
		if text, err = textfile.Read(name); err == nil {
			break
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(text))
	if err == nil {
		_, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return &Context{files, patterns}, nil
}

// Part is a tar in a file without a name, which the caller closes.
type Part struct {
	*os.File
	Size int64
	// Hash follows its names, modes, attributes and contents, but not its times.
	Hash string
}

// Pack returns what a path or a pattern selects, and what links in it lead to. All of it belongs to root.
func (c *Context) Pack(ctx context.Context, pattern string) (p Part, err error) {
	selected, err := fsutil.NewFilterFS(c.files, &fsutil.FilterOpt{
		ExcludePatterns: c.ignored, FollowPaths: []string{filepath.Join(".", pattern)},
		Map: func(_ string, stat *types.Stat) fsutil.MapResult {
			if stat.Uid, stat.Gid = 0, 0; fs.FileMode(stat.Mode)&fs.ModeSocket != 0 {
				return fsutil.MapResultExclude
			}
			return fsutil.MapResultKeep
		},
	})
	if err != nil {
		return p, err
	} else if p.File, err = os.CreateTemp("", "aenv-context-"); err != nil {
		return p, err
	}
	if err = errors.Join(os.Remove(p.Name()), fsutil.WriteTar(ctx, fsutil.WithHardlinkReset(selected), p)); err == nil {
		p.Size, err = p.Seek(0, io.SeekCurrent)
	}
	if err == nil {
		p.Hash, err = hash(tar.NewReader(p.Reader()))
	}
	if err != nil {
		p.Close()
	}
	return p, err
}

// Reader reads the tar from its beginning.
func (p Part) Reader() io.Reader { return io.NewSectionReader(p, 0, p.Size) }

func hash(archive *tar.Reader) (string, error) {
	sum := sha256.New()
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return fmt.Sprintf("%x", sum.Sum([]byte{2})), nil // the first byte keeps it apart from the hashes of other clients
		} else if err != nil {
			return "", err
		}
		delete(h.PAXRecords, "mtime")
		fmt.Fprintf(sum, "%c %q %q %o %d %d:%d %q\n", h.Typeflag, h.Name, h.Linkname, h.Mode, h.Size, h.Devmajor, h.Devminor, h.PAXRecords)
		if _, err := io.Copy(sum, archive); err != nil {
			return "", err
		}
	}
}
