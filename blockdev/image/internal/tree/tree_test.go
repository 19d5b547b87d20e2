package tree

import (
	"archive/tar"
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	it "aenv/blockdev/image/internal/imagetest"
	"aenv/repo"
)

// memory keeps chunks by their address in memory.
type memory map[*repo.Chunk]string

func (m memory) Put(data []byte) (*repo.Chunk, error) {
	c := &repo.Chunk{Size: uint32(len(data))}
	m[c] = string(data)
	return c, nil
}

// parse reads a layer written as words: dir/, file=content, symlink->target, link=>target.
func parse(layer string) (files []it.File) {
	for word := range strings.FieldsSeq(layer) {
		if name, target, ok := strings.Cut(word, "->"); ok {
			files = append(files, it.Symlink(name, target))
		} else if name, target, ok := strings.Cut(word, "=>"); ok {
			files = append(files, it.Link(name, target))
		} else if strings.HasSuffix(word, "/") {
			files = append(files, it.Dir(word))
		} else {
			name, data, _ := strings.Cut(word, "=")
			files = append(files, it.Reg(name, data))
		}
	}
	return files
}

func (m memory) stack(t testing.TB, layers ...[]it.File) (*Tree, error) {
	tree := New()
	for _, files := range layers {
		entries, err := ReadTar(t.Context(), bytes.NewReader(it.Tar(t, files...)), Marked, m, &tree.Budget)
		if err == nil {
			err = tree.Apply(entries)
		}
		if err != nil {
			return nil, err
		}
	}
	return tree, nil
}

// words lists what a directory holds, as parse reads it.
func (m memory) words(prefix string, dir *Inode) (words []string) {
	for name, n := range dir.Children {
		switch name = prefix + name; {
		case n.Type == Directory:
			words = append(append(words, name+"/"), m.words(name+"/", n)...)
		case n.Type == Symlink:
			words = append(words, name+"->"+n.Target)
		case len(n.Data) > 0:
			words = append(words, name+"="+m[n.Data[0].Chunk])
		default:
			words = append(words, name)
		}
	}
	return words
}

func TestLayers(t *testing.T) {
	for name, c := range map[string]struct{ layers, want string }{
		"whiteout":                       {"a b d/x | .wh.a .wh.d .wh.none no/.wh.x b/.wh.x", "b"},
		"whiteout after its own entry":   {"a=1 d/x | a=2 d/y .wh.a .wh.d", "a=2 d/ d/y"},
		"whiteout in the lowest layer":   {"a .wh.a d/ d/x d/.wh..wh..opq", "a d/ d/x"},
		"opaque first":                   {"d/x d/s/y | d/ d/.wh..wh..opq d/s/z", "d/ d/s/ d/s/z"},
		"opaque last":                    {"d/x d/s/y | d/ d/s/ d/s/z d/.wh..wh..opq", "d/ d/s/ d/s/z"},
		"opaque root":                    {"a | b .wh..wh..opq", "b"},
		"opaque only once":               {"d/x | d/y d/.wh..wh..opq | d/ d/z", "d/ d/y d/z"},
		"opaque over a symlink":          {"usr/x lib->usr | lib/.wh..wh..opq lib/ lib/y", "usr/ usr/x lib/ lib/y"},
		"whiteout through a symlink":     {"usr/x usr/y lib->usr | lib/.wh.x", "usr/ usr/y lib->usr"},
		"whiteout of a symlink":          {"usr/x lib->usr | lib/.wh.x lib/y .wh.lib", "usr/ usr/x lib/ lib/y"},
		"aufs bookkeeping":               {".wh..wh.aufs .wh..wh.plnk/ .wh..wh.plnk/1 a", "a"},
		"link target replaced":           {"a=1 b=>a | a=2", "a=2 b=1"},
		"link target removed":            {"a=1 b=>a | .wh.a", "b=1"},
		"link to a lower layer":          {"a=1 | b=>./a | a=2", "a=2 b=1"},
		"link to what the layer hides":   {"a=1 | .wh.a b=>a", "b=1"},
		"link to the newer file":         {"a=1 | a=2 b=>/a", "a=2 b=2"},
		"link to a symlink":              {"a=1 s->a b=>s", "a=1 s->a b->a"},
		"link through a symlink":         {"d/a=1 s->d b=>s/a", "d/ d/a=1 s->d b=1"},
		"link to itself":                 {"a=1 a=>a", "a=1"},
		"dot dot":                        {"../../a /b d/../../c l=>../../a", "a b c l"},
		"symlinked parent":               {"usr/lib/ lib->usr/lib | lib/x", "usr/ usr/lib/ usr/lib/x lib->usr/lib"},
		"absolute symlink":               {"d/s->/etc | d/s/x", "d/ d/s->/etc etc/ etc/x"},
		"symlink out of the root":        {"d/s->../../../tmp d/s/x", "d/ d/s->../../../tmp tmp/ tmp/x"},
		"dot dot after a symlink":        {"a/b/ s->a/b u->s/.. u/x", "a/ a/b/ a/x s->a/b u->s/.."},
		"targets stay verbatim":          {"s->/nix//store/./x/", "s->/nix//store/./x/"},
		"file over a symlink":            {"a=1 s->a | s=2", "a=1 s=2"},
		"file over a directory":          {"d/x | d=1 | d/", "d/"},
		"symlink over a directory":       {"d/x e/ | d->e d/y", "d->e e/ e/y"},
		"implied directory over a file":  {"d=1 | d/x", "d/ d/x"},
		"the last of equal entries wins": {"a=1 a=2 d/x d/", "a=2 d/ d/x"},
	} {
		t.Run(name, func(t *testing.T) {
			var layers [][]it.File
			for layer := range strings.SplitSeq(c.layers, "|") {
				layers = append(layers, parse(layer))
			}
			m := memory{}
			tree, err := m.stack(t, layers...)
			require.NoError(t, err)
			require.ElementsMatch(t, strings.Fields(c.want), m.words("", tree.Root))
		})
	}
}

func TestMetadataAcrossLayers(t *testing.T) {
	root, kept, replaced, link := it.Dir("./"), it.Dir("kept"), it.Dir("replaced").WithXattr("user.a", "1"), it.Link("b", "a")
	root.Mode, kept.Mode, replaced.Mode, link.Mode = 0o750, 0o1777, 0o700, 0o4755
	tree, err := memory{}.stack(t,
		[]it.File{it.Reg("a", "").WithXattr("security.capability", it.Capability), kept, replaced, root},
		[]it.File{it.Reg("kept/x", ""), it.Dir("replaced"), link})
	require.NoError(t, err)
	require.EqualValues(t, 0o750, tree.Root.Perm)
	require.EqualValues(t, 0o1777, tree.lookup("kept").Perm)
	require.EqualValues(t, 0o755, tree.lookup("replaced").Perm)
	require.Empty(t, tree.lookup("replaced").Xattrs)
	require.Same(t, tree.lookup("a"), tree.lookup("b"))
	require.EqualValues(t, 0o4755, tree.lookup("a").Perm)
	require.Equal(t, []Xattr{{"security.capability", it.Capability}}, tree.lookup("a").Xattrs)
}

func TestTextACL(t *testing.T) {
	for text, want := range map[string][]Xattr{
		"user::rw-\nuser:70000:r--\ngroup::r-x\nmask::r--\nother::---\n": {{AccessACL, it.ACL(0o640, 70000)}},
		"user::rw-,group::r-x,other::---,user:ann:r--:70000,mask::r--":   {{AccessACL, it.ACL(0o640, 70000)}},
		"user::rw-,group::r-x,other::---,user:ann:r--,mask::r--":         nil,
	} {
		require.Equal(t, want, tarXattrs(&tar.Header{PAXRecords: map[string]string{"SCHILY.acl.access": text}}), text)
	}
}

func TestRefusals(t *testing.T) {
	device, owner, unknown := it.Reg("f", ""), it.Reg("f", ""), it.Reg("f", "")
	device.Typeflag, device.Devmajor = tar.TypeChar, 4096
	owner.Uid = 1 << 32
	unknown.Typeflag = 'M'
	deep := strings.Repeat("d/", 600)
	chain := "s0/"
	for i := range MaxSymlinks {
		chain += fmt.Sprintf(" s%d->s%d", i+1, i)
	}
	_, err := memory{}.stack(t, parse(chain+" s40/x "+strings.Repeat("d/", MaxDepth-1)+strings.Repeat("n", MaxName)))
	require.NoError(t, err, "a layer at the limits")

	for want, files := range map[string][]it.File{
		`entry "/a/x": symlink loop`:             parse("a->b b->a a/x"),
		"limit of 40 symlinks":                   parse(chain + " t->s40 t/x"),
		"depth limit of 1024":                    parse("s->" + deep + "e s/" + deep + "x"),
		"path exceeds the limit of 4095":         parse(strings.Repeat("name/", 900)),
		"name exceeds the limit of 255":          parse(strings.Repeat("n", 256) + "/x"),
		`hard link to "/a", which does not`:      parse("b=>a"),
		"hard link to the directory":             parse("d/ b=>d"),
		`"f" is not a directory`:                 parse("f f/x"),
		"the root must be a directory":           parse(".->x"),
		"whiteout names no file":                 parse("d/.wh..."),
		"symlink target must have":               parse("s->"),
		"device number 4096:0":                   {device},
		"owner 4294967296:0 is out of range":     {owner},
		"unsupported tar entry type 'M'":         {unknown},
		"attributes exceed the limit of 65536 b": {it.Reg("f", "").WithXattr("user.a", strings.Repeat("x", MaxXattrBytes))},
	} {
		_, err := memory{}.stack(t, files)
		require.ErrorContains(t, err, want)
	}
}

func TestBudget(t *testing.T) {
	for want, budget := range map[string]Budget{
		"unpacked size exceeds the limit of 1024 GiB": {bytes: MaxBytes - 3},
		"limit of 8388608 files":                      {inodes: MaxInodes - 3},
		"exceed the limit of 2 GiB":                   {metadata: MaxMetadata - 4},
		"link targets and extended attributes exceed": {metadata: MaxMetadata - 7},
	} {
		tree := New()
		tree.Budget = budget
		entries, err := ReadTar(t.Context(), bytes.NewReader(it.Tar(t, parse("s->d s/b/c=data")...)), Marked, memory{}, &tree.Budget)
		if err == nil {
			err = tree.Apply(entries)
		}
		require.ErrorContains(t, err, want)
	}
}
