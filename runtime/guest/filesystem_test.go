//go:build linux

package guest_test

import (
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
)

const fsCall = "filesystem.Filesystem/"

func (s *sandbox) stat(path string) object {
	return s.call(fsCall+"Stat", object{"path": path})["entry"].(object)
}

func TestStat(t *testing.T) {
	s := start(t)
	s.run("", "umask 022; printf abc >file; touch -d @1000000000.5 file; chmod 4654 file; mkdir -m 1777 dir; ln -s dir link; ln -s nowhere broken")
	require.Equal(t, object{
		"name": "file", "path": s.home + "/file", "type": "FILE_TYPE_FILE", "size": "3", "mode": float64(0o654),
		"permissions": "-rwSr-xr--", "owner": "user", "group": "user", "modifiedTime": "2001-09-09T01:46:40.500Z",
	}, s.stat("~/file"))
	require.Equal(t, "drwxrwxrwt", s.stat("dir")["permissions"])
	require.Subset(t, s.stat("link"), object{"type": "FILE_TYPE_DIRECTORY", "isSymlink": true, "symlinkTarget": s.home + "/dir", "mode": float64(0o777)})
	require.Subset(t, s.stat("broken"), object{"type": "FILE_TYPE_SYMLINK", "isSymlink": true, "symlinkTarget": "nowhere"})
	for _, path := range []string{"missing", "file/below"} {
		require.Equal(t, "not_found", s.try(fsCall+"Stat", object{"path": path})["code"])
	}
	require.Equal(t, "unauthenticated", s.try(fsCall+"Stat", object{"path": "/"}, as("ghost")...)["code"])

	s.init(guest.Init{WorkDir: s.etc})
	require.Equal(t, s.etc, s.stat("")["path"])
	require.Equal(t, s.home, s.stat(".")["path"])
}

func TestMakeMoveRemove(t *testing.T) {
	s := start(t)
	require.Equal(t, s.home+"/a/b", at(s.call(fsCall+"MakeDir", object{"path": "a/b"}), "entry", "path"))
	require.Equal(t, "user", s.stat("a")["owner"])
	require.Equal(t, "already_exists", s.try(fsCall+"MakeDir", object{"path": "a/b"})["code"])
	s.write(s.home+"/a/b/file", "x")
	require.Equal(t, "invalid_argument", s.try(fsCall+"MakeDir", object{"path": "a/b/file"})["code"])

	require.Equal(t, "not_found", s.try(fsCall+"Move", object{"source": "missing", "destination": "c/d"})["code"])
	require.NoDirExists(t, s.home+"/c")
	require.Equal(t, "d", at(s.call(fsCall+"Move", object{"source": "a", "destination": "c/d"}), "entry", "name"))
	require.Equal(t, "x", s.read(s.home+"/c/d/b/file"))

	for range 2 {
		s.call(fsCall+"Remove", object{"path": "c"})
		require.NoDirExists(t, s.home+"/c")
	}
}

func TestListDir(t *testing.T) {
	s := start(t)
	s.run("", `mkdir -p b/c/d; touch a b/z $'bad\xff'; ln -s b link`)
	list := func(path string, depth int) (paths []string) {
		entries, _ := s.call(fsCall+"ListDir", object{"path": path, "depth": depth})["entries"].([]any)
		for _, entry := range entries {
			paths = append(paths, at(entry, "path").(string)[len(s.home)+1:])
		}
		return paths
	}
	require.Equal(t, []string{"a", "b", "bad\uFFFD", "link"}, list(".", 0))
	require.Equal(t, []string{"a", "b", "b/c", "b/z", "bad\uFFFD", "link"}, list(".", 2))
	require.Equal(t, []string{"link/c", "link/c/d", "link/z"}, list("link", 9))
	require.Equal(t, "not_found", s.try(fsCall+"ListDir", object{"path": "missing"})["code"])
	require.Equal(t, "invalid_argument", s.try(fsCall+"ListDir", object{"path": "a"})["code"])
}

// changes polls a watcher, and returns "TYPE name" for each change.
func (s *sandbox) changes(watcher object) (seen []string) {
	events, _ := s.call(fsCall+"GetWatcherEvents", watcher)["events"].([]any)
	for _, event := range events {
		seen = append(seen, at(event, "type").(string)[len("EVENT_TYPE_"):]+" "+at(event, "name").(string))
	}
	return seen
}

func TestPolledWatcher(t *testing.T) {
	s := start(t)
	s.run("", "mkdir old; touch old/file")
	watcher := s.call(fsCall+"CreateWatcher", object{"path": "."})
	s.run("", "echo x >f; chmod 600 f; mv f g; rm g; rm old/file")
	require.Equal(t, []string{"CREATE f", "WRITE f", "CHMOD f", "RENAME f", "CREATE g", "REMOVE g"}, s.changes(watcher))
	require.Empty(t, s.changes(watcher))
	s.call(fsCall+"RemoveWatcher", watcher)
	require.Equal(t, "not_found", s.try(fsCall+"GetWatcherEvents", watcher)["code"])
	require.Equal(t, "not_found", s.try(fsCall+"CreateWatcher", object{"path": "missing"})["code"])
	require.Equal(t, "invalid_argument", s.try(fsCall+"CreateWatcher", object{"path": "/dev/null"})["code"])
}

func TestRecursiveWatcherFollowsTheTree(t *testing.T) {
	s := start(t)
	s.run("", "mkdir -p w/old")
	watcher := s.call(fsCall+"CreateWatcher", object{"path": "w", "recursive": true})
	s.write(s.home+"/w/old/a/b/file", "x")
	require.Subset(t, s.changes(watcher), []string{"CREATE old/a", "CREATE old/a/b", "CREATE old/a/b/file", "WRITE old/a/b/file"})
	s.run("", "mv w/old w/new")
	require.Equal(t, []string{"RENAME old", "CREATE new"}, s.changes(watcher))
	require.NoError(t, os.Remove(s.home+"/w/new/a/b/file"))
	s.run("", "mv w/new outside; touch outside/unseen")
	require.Equal(t, []string{"REMOVE new/a/b/file", "RENAME new"}, s.changes(watcher))
}

func TestUnreadWatcherSaysThatItOverflowed(t *testing.T) {
	s := start(t)
	s.write(s.home+"/0", "")
	s.write(s.home+"/1", "")
	watcher := s.call(fsCall+"CreateWatcher", object{"path": "."})
	for i := range 70000 { // in turn, since the kernel merges repeats
		require.NoError(t, os.Chtimes(s.home+"/"+strconv.Itoa(i%2), time.Unix(1, 0), time.Unix(1, 0)))
	}
	require.Equal(t, "aborted", s.try(fsCall+"GetWatcherEvents", watcher)["code"])
}

func TestWatchDir(t *testing.T) {
	s := start(t)
	events := s.stream(fsCall+"WatchDir", s.frames(object{"path": ".", "includeEntry": true}), "Keepalive-Ping-Interval", "1")
	message, _ := events.next()
	require.Equal(t, object{"start": object{}}, message)
	message, _ = events.next()
	require.Equal(t, object{"keepalive": object{}}, message)
	require.NoError(t, os.Mkdir(s.home+"/dir", 0o755))
	for message["filesystem"] == nil {
		message, _ = events.next()
	}
	require.Subset(t, message["filesystem"], object{"name": "dir", "type": "EVENT_TYPE_CREATE"})
	require.Equal(t, "FILE_TYPE_DIRECTORY", at(message, "filesystem", "entry", "type"))
}
