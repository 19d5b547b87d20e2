package main

import (
	"archive/tar"
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

// importFiles takes names and contents in turn.
func (u *user) importFiles(name string, files ...string) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for ; len(files) > 0; files = files[2:] {
		require.NoError(u, w.WriteHeader(&tar.Header{Name: files[0], Mode: 0o640, Uid: 7, Size: int64(len(files[1]))}))
		_, err := w.Write([]byte(files[1]))
		require.NoError(u, err)
	}
	require.NoError(u, w.Close())
	u.write("files.tar", archive.Bytes())
	u.ok("import tar:files.tar " + name)
}

func TestFilesAreListedReadAndCompared(t *testing.T) {
	u := newUser(t)
	u.importFiles("before", "work/a", "one\n", "work/gone", "", "work/sub/same", "x")
	u.importFiles("after", "work/a", "two\n", "work/\x1b[2J", "", "work/sub/same", "x")

	require.Equal(t, "/work/\\x1b[2J\n/work/a\n/work/sub\n/work/sub/same\n", u.ok("ls-files after work"))
	require.Equal(t, "/lost+found\n/work\n", u.ok("ls-files after --shallow"))
	require.Regexp(t, `^file +0640 +7 +0 +4 1970-01-01T00:00:00Z /work/a\n$`, u.ok("ls-files after /work/a -l"))
	require.JSONEq(t, `{"flushed": true, "files": [
		{"path": "/work/a", "type": "file", "mode": 416, "uid": 7, "gid": 0, "size": 4, "modifiedAt": "1970-01-01T00:00:00Z"}]}`, u.ok("ls-files after /work/a --json"))
	require.Equal(t, "two\n", u.ok("cat after work/a"))

	require.Equal(t, "added      /work/\\x1b[2J\nmodified   /work/a\ndeleted    /work/gone\n", u.ok("diff --files before after"))
	require.Equal(t, "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,1 +1,1 @@\n-one\n+two\n", u.ok("diff --patch before after work/a"))
	require.Empty(t, u.ok("diff --files --exit-code before after work/sub"))
	u.fails(1, "diff --files --exit-code before after", "differ")

	u.fails(1, "cat after work/gone", `"/work/gone"`, "does not exist")
	u.fails(1, "cat after work", "is a directory")
	u.fails(1, "ls-files after --disk drive1", `no disk "drive1"`)
	u.fails(1, "diff before after work", "needs --files")
	u.image("noise", 1<<20)
	u.ok("import noise noise")
	u.fails(1, "ls-files noise", "noise", "not ext2, ext3 or ext4")
}
