package tree

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// describe maps each name below dir to its mode and its content or target.
func describe(t *testing.T, dir string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		require.NoError(t, err)
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(path)
			content = fmt.Sprint(string(data), " ", info.ModTime().Unix(), " ", info.Sys().(*syscall.Stat_t).Nlink)
		}
		found["."+strings.TrimPrefix(path, dir)] = fmt.Sprint(info.Mode(), " ", content)
		return nil
	}))
	return found
}

func dir(name string) tar.Header { return tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755} }

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: 3}
}

func symlink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

func hardLink(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}
}

func archive(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, h := range headers {
		require.NoError(t, w.WriteHeader(&h))
		_, err := io.WriteString(w, "new"[:h.Size])
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return &b
}

func TestRoundTrip(t *testing.T) {
	t.Chdir(t.TempDir())
	long := strings.Repeat("é", 100)
	require.NoError(t, os.MkdirAll("in/closed/empty", 0o750))
	require.NoError(t, os.WriteFile("in/closed/"+long, []byte("secret"), 0o400))
	require.NoError(t, os.WriteFile("in/run", []byte("#!/bin/sh"), 0o755))
	require.NoError(t, os.Chtimes("in/run", time.Time{}, time.Unix(1e9, 9e8)))
	require.NoError(t, os.Link("in/run", "in/same"))
	require.NoError(t, os.Symlink("/nowhere", "in/dangling"))
	require.NoError(t, os.Symlink("in", "link"))
	require.NoError(t, os.Chmod("in/closed", 0o550))
	t.Cleanup(func() { _, _ = os.Chmod("in/closed", 0o700), os.Chmod("out/closed", 0o700) })
	want := describe(t, "in")
	require.NoError(t, syscall.Mkfifo("in/pipe", 0o600))

	var stream, progress bytes.Buffer
	packed, err := Pack(&stream, &progress, "link", "top")
	require.NoError(t, err)
	require.Equal(t, Totals{Files: 4, Bytes: 15, Skipped: []string{"in/pipe"}}, packed)
	require.Equal(t, 15, progress.Len())
	unpacked, err := Unpack(&stream, io.Discard, "out", false)
	require.NoError(t, err)
	require.Equal(t, Totals{Files: 4, Bytes: 15}, unpacked)
	require.Equal(t, want, describe(t, "out"))
}

func TestUnpackOntoFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.MkdirAll("out/sub", 0o700))
	require.NoError(t, os.WriteFile("out/a", []byte("old"), 0o600))
	before := describe(t, ".")
	unpack := func(destination string, replace bool, r io.Reader) error {
		_, err := Unpack(r, io.Discard, destination, replace)
		return err
	}
	require.ErrorIs(t, unpack("out", false, archive(t, dir("./"), file("a"))), ErrExists)
	require.ErrorIs(t, unpack("out/a", false, archive(t, file("a"))), ErrExists)
	require.ErrorContains(t, unpack("out", true, archive(t, dir("./"), file("sub"))), "is a directory")
	require.ErrorIs(t, unpack("out/a", true, io.LimitReader(archive(t, file("a")), 513)), io.ErrUnexpectedEOF)
	require.Equal(t, before, describe(t, "."), "a failure loses nothing, and leaves nothing")

	require.NoError(t, unpack("out", true, archive(t, dir("./"), file("a"), dir("sub/"))))
	require.Equal(t, map[string]string{".": "drwx------ ", "./sub": "drwx------ ", "./a": "-rw-r--r-- new 0 1"}, describe(t, "out"))
}

func TestNothingPrivilegedIsMade(t *testing.T) {
	out := filepath.Join(t.TempDir(), "out")
	setuid, setgid := file("setuid"), dir("setgid/")
	setuid.Mode, setgid.Mode = 0o6755, 0o3755
	totals, err := Unpack(archive(t, dir("./"), setuid, setgid,
		tar.Header{Typeflag: tar.TypeChar, Name: "null", Devmajor: 1, Devminor: 3}, tar.Header{Typeflag: tar.TypeFifo, Name: "pipe"}), io.Discard, out, false)
	require.NoError(t, err)
	require.Equal(t, []string{"null", "pipe"}, totals.Skipped)
	require.Equal(t, map[string]string{".": "drwxr-xr-x ", "./setgid": "drwxr-xr-x ", "./setuid": "-rwxr-xr-x new 0 1"}, describe(t, out))
}

// unpackBeside unpacks into a directory whose neighbours must stay as they are.
func unpackBeside(t *testing.T, headers func(outside string) []tar.Header) error {
	outside := t.TempDir()
	require.NoError(t, os.Mkdir(outside+"/other", 0o700))
	require.NoError(t, os.WriteFile(outside+"/victim", []byte("old"), 0o600))
	before, list := describe(t, outside), headers(outside)
	_, err := Unpack(archive(t, list...), io.Discard, outside+"/out", true)
	after := describe(t, outside)
	maps.DeleteFunc(after, func(name, _ string) bool { return name == "./out" || strings.HasPrefix(name, "./out/") })
	require.Equal(t, before, after, "%v", list)
	return err
}

func TestEscapesAreRefused(t *testing.T) {
	for name, headers := range map[string]func(string) []tar.Header{
		"dots":                 func(string) []tar.Header { return []tar.Header{dir("./"), file("../victim")} },
		"dots below a name":    func(string) []tar.Header { return []tar.Header{dir("top/"), file("top/../../victim")} },
		"an absolute name":     func(o string) []tar.Header { return []tar.Header{dir("./"), file(o + "/victim")} },
		"a relative link":      func(string) []tar.Header { return []tar.Header{dir("./"), symlink("l", ".."), file("l/victim")} },
		"an absolute link":     func(o string) []tar.Header { return []tar.Header{dir("./"), symlink("l", o), dir("l/new/")} },
		"a link as the top":    func(string) []tar.Header { return []tar.Header{symlink("top", "other"), file("top/new")} },
		"a second top":         func(string) []tar.Header { return []tar.Header{file("out"), file("victim")} },
		"a hard link":          func(string) []tar.Header { return []tar.Header{dir("./"), hardLink("h", "../victim")} },
		"a hard link as a top": func(string) []tar.Header { return []tar.Header{hardLink("out", "victim")} },
		"a hard link by a link": func(string) []tar.Header {
			return []tar.Header{dir("./"), symlink("l", ".."), hardLink("h", "l/victim")}
		},
	} {
		require.Error(t, unpackBeside(t, headers), name)
	}
}

func TestRandomArchivesStayInside(t *testing.T) {
	random, accepted := rand.New(rand.NewPCG(1, 2)), 0
	for range 400 {
		err := unpackBeside(t, func(outside string) []tar.Header {
			pick := func(names ...string) string { return names[random.IntN(len(names))] }
			headers := []tar.Header{dir("./")}
			for range 1 + random.IntN(5) {
				name := pick("a", "a", "b", "b", "a/b", "a/victim", "b/other")
				target := pick("a", "b", ".", "..", "../victim", "../other", "a/victim", outside, outside+"/victim")
				headers = append(headers, []tar.Header{dir(name), file(name), symlink(name, target), hardLink(name, target)}[random.IntN(4)])
			}
			return headers
		})
		if err == nil {
			accepted++
		}
	}
	require.Greater(t, accepted, 20)
}
