//go:build linux

package guest_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
)

var longAgo = time.Unix(1e9, 0)

// archive packs entries written as "dir/", "file=content", "link->target" or
// "link=>original". Files have mode 0640, and directories 0750.
func archive(entries ...string) *bytes.Buffer {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, entry := range entries {
		header, content := tar.Header{Name: entry, Typeflag: tar.TypeDir, Mode: 0o750, ModTime: longAgo, Uid: 77}, ""
		if name, to, ok := strings.Cut(entry, "->"); ok {
			header.Name, header.Linkname, header.Typeflag = name, to, tar.TypeSymlink
		} else if name, to, ok := strings.Cut(entry, "=>"); ok {
			header.Name, header.Linkname, header.Typeflag = name, to, tar.TypeLink
		} else if name, text, ok := strings.Cut(entry, "="); ok {
			header.Name, header.Size, header.Typeflag, header.Mode, content = name, int64(len(text)), tar.TypeReg, 0o640, text
		}
		if err := w.WriteHeader(&header); err != nil {
			panic(err)
		}
		_, _ = io.WriteString(w, content)
	}
	w.Close()
	return &b
}

// tree lists what is below dir in the notation of archive.
func (s *sandbox) tree(dir string) string {
	var entries []string
	require.NoError(s, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		switch name := strings.TrimPrefix(path, dir+"/"); {
		case err != nil || path == dir:
		case entry.IsDir():
			entries = append(entries, name+"/")
		case entry.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(path)
			entries = append(entries, name+"->"+target)
		default:
			entries = append(entries, name+"="+s.read(path))
		}
		return err
	}))
	return strings.Join(entries, " ")
}

func (s *sandbox) attributes(path string) string {
	var st syscall.Stat_t
	require.NoError(s, syscall.Lstat(path, &st))
	return fmt.Sprintf("%o %d:%d", st.Mode&0o7777, st.Uid, st.Gid)
}

func TestCopyPlacesFiles(t *testing.T) {
	s := start(t)
	for i, c := range []struct{ before, context, source, destination, want string }{
		{"", "d/a=1 b=2", "d/a", "x", "x=1"},
		{"", "d/a=1", "./d/a", "x/y/", "x/ x/y/ x/y/a=1"},
		{"", "d/a=1", "d/a", "x/.", "x/ x/a=1"},
		{"x/", "./a=1", "a", "x", "x/ x/a=1"},
		{"x->y y=old", "a=1", "a", "x", "x=1 y=old"},
		{"", "l->nowhere", "l", "x", "x->nowhere"},
		{"", "d/ d/a=1 d/e/ d/l->a d/h=>d/a dd=2", "d", "x", "x/ x/a=1 x/e/ x/h=1 x/l->a"},
		{"x/a=old x/b=2", "d/ d/a=1", "d/", "x/", "x/ x/a=1 x/b=2"},
		{"", "d/", "d", "x", "x/"},
		{"lib->usr/lib usr/lib/", "./ lib/ lib/a=1", ".", ".", "lib->usr/lib usr/ usr/lib/ usr/lib/a=1"},
		{"", "d/a=1 d/e/ d/e/b=2 d/l->/a", "d/*", "x", "x/ x/a=1 x/e/ x/e/b=2 x/l->/a"},
		{"", "d/a=1", "d/*", "x", "x/ x/a=1"},
		{"", "p.json=1 p-lock.json=2", "p*.json", "./", "p-lock.json=2 p.json=1"},
		{"", "s/a.py=1 s/m/b.py=2", "s/**/*.py", "x", "x/ x/a.py=1 x/m/ x/m/b.py=2"},
		{"", "s/a=1 s/b=2", "s/{a,b}", "x", "x/ x/a=1 x/b=2"},
		{"app.jar=old", "t/app-1.jar=1", "t/*.jar", "app.jar", "app.jar=1"},
		{"", "p/[id].tsx=1", "p/[id].tsx", "x", "x=1"},
		{"", "p/[id].tsx=1", `p/\[id\].tsx`, "x", "x=1"},
		{"", "d/a=1", `d\a`, "x", "x=1"},
		{"", "a=1", "a", "x/../y", "y=1"},
	} {
		dir := fmt.Sprint(s.home, "/", i)
		require.NoError(t, s.daemon().UploadTree(t.Context(), "", dir, archive(strings.Fields(c.before)...)))
		step := guest.Copy{Source: c.source, Destination: c.destination, WorkDir: dir}
		require.NoError(t, s.daemon().Copy(t.Context(), step, archive(strings.Fields(c.context)...)), c)
		require.Equal(t, c.want, s.tree(dir), c)
	}
}

func TestCopySetsOwnersAndModes(t *testing.T) {
	s := start(t)
	s.needRoot()
	for i, c := range []struct{ user, owner, mode, ids, dir, file string }{
		{"", "", "", "4100:4200", "750", "640"},
		{"root", "", "0711", "0:0", "711", "711"},
		{"root", "user", "4755", "4100:4200", "4755", "4755"},
		{"", "root:extra", "", "0:4300", "750", "640"},
		{"", "55", "", "55:55", "750", "640"},
		{"", "55:66", "", "55:66", "750", "640"},
	} {
		dir := fmt.Sprint(s.home, "/", i)
		step := guest.Copy{Source: "d", Destination: dir + "/x", User: c.user, Owner: c.owner, Mode: c.mode}
		require.NoError(t, s.daemon().Copy(t.Context(), step, archive("d/e/f=1", "d/e/", "d/l->e", "d/")))
		for path, mode := range map[string]string{"": "755", "/x": c.dir, "/x/e": c.dir, "/x/e/f": c.file, "/x/l": "777"} {
			require.Equal(t, mode+" "+c.ids, s.attributes(dir+path), "%s %v", path, c)
		}
	}
	require.NoError(t, s.daemon().Copy(t.Context(), guest.Copy{Source: "d", Destination: ".", Owner: "55"}, archive("d/", "d/f=1")))
	require.Equal(t, "755 4100:4200", s.attributes(s.home), "a directory that exists")
	require.Equal(t, "640 55:55", s.attributes(s.home+"/f"))
}

func TestBadArchivesWriteNothingOutside(t *testing.T) {
	s := start(t)
	s.write(s.home+"/out/secret", "kept")
	for context, want := range map[string]string{
		"../out/f=1":                  "has '..'",
		"a/../../out/f=1":             "has '..'",
		"h=>../out/secret":            "has '..'",
		"l->../out l/f=1":             "below one of its symbolic links",
		"m->../out m/ m/new/f=1":      "below one of its symbolic links",
		"n->../out h=>n/secret":       "below one of its symbolic links",
		"o->../out p=>o p/f=1":        "below one of its symbolic links",
		"q/ q=1":                      "is a directory",
		"r=1 r/":                      "not a directory",
		"s->../out/secret s=1 s/f=1":  "below one of its symbolic links",
		"t->../out/secret t=new /../": "has '..'",
	} {
		require.ErrorContains(t, s.daemon().UploadTree(t.Context(), "", "in", archive(strings.Fields(context)...)), want, context)
		require.Equal(t, "secret=kept", s.tree(s.home+"/out"), context)
	}
	try := func(step guest.Copy, body io.Reader) error { return s.daemon().Copy(t.Context(), step, body) }
	all := guest.Copy{Source: ".", Destination: "in"}
	require.ErrorContains(t, try(all, strings.NewReader(noise(1<<20))), "read the tar archive")
	require.ErrorContains(t, try(all, io.LimitReader(archive("f="+noise(4096)), 2048)), "unexpected EOF")
	require.ErrorContains(t, try(guest.Copy{Source: ".", Destination: "in", Mode: "u+x"}, archive()), `mode "u+x"`)
	require.ErrorContains(t, try(guest.Copy{Source: "*.jar", Destination: "x.jar"}, archive("a.jar=1", "b.jar=2")), "end with /")
}

func TestTreesComeBack(t *testing.T) {
	s := start(t)
	d, ctx := s.daemon(), t.Context()
	const content = ".hidden=0 a/ a/f=1 a/up->.. empty/ gone->nowhere"
	var packed bytes.Buffer
	zip := gzip.NewWriter(&packed)
	_, _ = archive(strings.Fields(content)...).WriteTo(zip)
	require.NoError(t, zip.Close())
	packed.Write(make([]byte, 512))
	require.NoError(t, d.UploadTree(ctx, "", "first", &packed))
	require.NoError(t, syscall.Mkfifo(s.home+"/first/pipe", 0o600))
	require.NoError(t, os.Symlink("first", s.home+"/link"))

	stream, err := d.DownloadTree(ctx, "", "link")
	require.NoError(t, err)
	defer stream.Close()
	require.NoError(t, d.UploadTree(ctx, "", "second", stream))
	require.Equal(t, content, s.tree(s.home+"/second"))
	for name, mode := range map[string]string{"a": "750", "a/f": "640"} {
		require.Equal(t, fmt.Sprintf("%s %d:%d", mode, s.uid, s.gid), s.attributes(s.home+"/second/"+name))
	}
	info, err := os.Stat(s.home + "/second/a/f")
	require.NoError(t, err)
	require.True(t, longAgo.Equal(info.ModTime()))

	for path, want := range map[string]string{"first/a": "./= f=1 up=", "first/a/f": "f=1", "/proc/sys/kernel/ostype": "ostype=Linux\n"} {
		stream, err := d.DownloadTree(ctx, "", path)
		require.NoError(t, err)
		defer stream.Close()
		var got []string
		for entries := tar.NewReader(stream); ; {
			header, err := entries.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			text, _ := io.ReadAll(entries)
			got = append(got, header.Name+"="+string(text))
		}
		require.Equal(t, want, strings.Join(got, " "))
	}
}
