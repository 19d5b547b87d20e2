package buildcontext

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"github.com/ulikunitz/xz"
)

// newContext makes files, each NAME, NAME=TEXT, NAME/ or NAME>TARGET, and enters their directory.
func newContext(t *testing.T, files ...string) *Context {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("outside", nil, 0o600))
	require.NoError(t, os.Mkdir("context", 0o755))
	t.Chdir("context")
	for _, spec := range files {
		spec, text, _ := strings.Cut(spec, "=")
		name, target, isLink := strings.Cut(spec, ">")
		require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
		if isLink {
			require.NoError(t, os.Symlink(target, name))
		} else if !strings.HasSuffix(name, "/") {
			require.NoError(t, os.WriteFile(name, []byte(text), 0o644))
		}
	}
	c, err := Open(".", "Dockerfile")
	require.NoError(t, err)
	return c
}

// sent spells each batch as its source and its entries.
func sent(t *testing.T, c *Context, s Selection) string {
	batches, err := c.Select(s)
	if err != nil {
		return err.Error()
	}
	var all []string
	for _, files := range batches {
		sum, err := files.Sum()
		require.NoError(t, err)
		var packed bytes.Buffer
		require.NoError(t, files.Pack(&packed, sum))
		require.EqualValues(t, sum.Size, packed.Len())
		text := files.Source + ":"
		for r := tar.NewReader(&packed); ; {
			h, err := r.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			content, _ := io.ReadAll(r)
			text += " " + strings.TrimSuffix(strings.TrimSuffix(h.Name+"="+string(content), "=")+">"+h.Linkname, ">")
		}
		all = append(all, text)
	}
	return strings.Join(all, "; ")
}

func sources(names ...string) Selection { return Selection{Sources: names} }

func TestSources(t *testing.T) {
	c := newContext(t, "a=1", "[id].js", "src/a=2", "src/empty/", "src/sub/b.go", "src/up>../../outside", "lib/sub=3", "link>src/a", "dirlink>src/sub", "out>../outside")
	for _, test := range []struct {
		Selection
		want string
	}{
		{sources("/a"), "a: a=1"},
		{sources("link"), "link: link=2"},
		{sources("dirlink"), ".: b.go"},
		{sources("[[]id].js"), `\[id].js: [id].js`},
		{sources("a", "li?", "src/a"), ".: a=2 sub=3"},
		{sources("*.absent"), ""},
		{sources("./src/"), ".: a=2 empty/ sub/ sub/b.go up>../../outside"},
		{Selection{Sources: []string{"src"}, Exclude: []string{"**/*.go", "a", "up"}}, ".: empty/ sub/"},
		{Selection{Sources: []string{"**/*.go"}, Parents: true}, ".: src/ src/sub/ src/sub/b.go"},
		{Selection{Sources: []string{"src/./sub/b.go"}, Parents: true}, ".: sub/ sub/b.go"},
		{sources("../outside"), "outside is not in the context, ."},
		{sources("out"), "out is a link that leads out of the context, ."},
		{sources("src/up"), "src/up is a link that leads out of the context, ."},
		{sources("src", "lib"), "sub is a directory in one source and a file in another"},
	} {
		require.Equal(t, test.want, sent(t, c, test.Selection), test.Sources)
	}
}

func TestIgnoreFile(t *testing.T) {
	c := newContext(t, ".dockerignore=\ufeff# comment\r\n.*\r\n**/*.log\r\n/deps\r\n!deps/*/keep\r\nsecret\r\n",
		"a", "a.log", "src/b.log", "deps/x/keep", "deps/x/drop", "deps/y/drop", "secret", "alias>secret")
	require.Equal(t, ".: a alias>secret deps/ deps/x/ deps/x/keep src/", sent(t, c, sources(".")))
	require.Equal(t, ".: x/ x/keep", sent(t, c, sources("deps")))
	require.Equal(t, "a: a", sent(t, c, sources("a*")))
	for _, name := range []string{"secret", "alias", "deps/y"} {
		require.Equal(t, name+" is not in the context: .dockerignore leaves it out", sent(t, c, sources(name)))
	}
	require.False(t, c.mayExcept("node_modules"), "an ignored directory is not walked in vain")

	c = newContext(t, ".dockerignore=a", "Dockerfile.dockerignore=*\n!a", "a", "b")
	require.Equal(t, ".: a", sent(t, c, sources(".")))
}

func TestArchives(t *testing.T) {
	for name, compress := range map[string]func(io.Writer) (io.WriteCloser, error){
		"gzip": func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriterLevel(w, gzip.BestSpeed) },
		"xz":   func(w io.Writer) (io.WriteCloser, error) { return xz.NewWriter(w) },
		"zstd": func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) },
	} {
		var b bytes.Buffer
		compressed, err := compress(&b)
		require.NoError(t, err)
		w := tar.NewWriter(compressed)
		require.NoError(t, w.AddFS(fstest.MapFS{"d/f": {Data: []byte("in")}}))
		require.NoError(t, errors.Join(w.Close(), compressed.Close()))

		c := newContext(t, "packed="+b.String(), "plain.tar=text")
		require.Equal(t, ".: plain.tar=text; .: d d/f=in", sent(t, c, Selection{Sources: []string{"plain.tar", "packed"}, Unpack: true}), name)
		require.Equal(t, "packed: packed="+b.String(), sent(t, c, sources("packed")))
	}
}

func TestSumFollowsAllButTimes(t *testing.T) {
	c := newContext(t, "a=1", "l>a")
	selectAll := func() (*Files, Sum) {
		batches, err := c.Select(sources("."))
		require.NoError(t, err)
		sum, err := batches[0].Sum()
		require.NoError(t, err)
		return batches[0], sum
	}
	files, first := selectAll()
	require.NoError(t, os.Chtimes("a", time.Time{}, time.Unix(1e9, 0)))
	_, sum := selectAll()
	require.Equal(t, first, sum)

	require.NoError(t, os.WriteFile("a", []byte("2"), 0))
	var packed bytes.Buffer
	require.ErrorContains(t, files.Pack(&packed, first), "changed")
	require.Less(t, int64(packed.Len()), first.Size)

	seen := map[string]bool{first.Hash: true}
	for _, change := range []func() error{
		func() error { return nil },
		func() error { return os.Chmod("a", 0o755) },
		func() error { return os.Rename("a", "b") },
		func() error { return errors.Join(os.Remove("l"), os.Symlink("b", "l")) },
		func() error { return os.Mkdir("empty", 0o755) },
	} {
		require.NoError(t, change())
		_, sum := selectAll()
		require.False(t, seen[sum.Hash])
		seen[sum.Hash] = true
	}
}
