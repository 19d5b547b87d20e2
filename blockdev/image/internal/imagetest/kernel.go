package imagetest

import (
	"archive/tar"
	"crypto/sha256"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Tool returns a command, and skips the test if its program is not installed.
func Tool(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	for _, candidate := range []string{name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			cmd := exec.Command(path, args...)
			cmd.Env = append(os.Environ(), "LC_ALL=C")
			return cmd
		}
	}
	t.Skipf("SKIPPED: %s is not installed", name)
	return nil
}

// Run runs a Tool, requires it to succeed and returns what it printed.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := Tool(t, name, args...).CombinedOutput()
	require.NoError(t, err, "%s %q: %.4000s", name, args, out)
	return string(out)
}

var cleanCheck = regexp.MustCompile(`^e2fsck \d.*\n(Pass \d: .*\n){5}.*: \d+/\d+ files .* blocks\n$`)

// Fsck requires e2fsck to pass an image without a remark.
func Fsck(t testing.TB, image string) {
	t.Helper()
	out := Run(t, "e2fsck", "-fn", image)
	require.True(t, cleanCheck.MatchString(out), "e2fsck complains:\n%.4000s", out)
}

// Mount mounts an image, or skips the test if loop devices are out of reach.
func Mount(t testing.TB, image string) (dir string, unmount func()) {
	t.Helper()
	if _, err := os.Stat("/dev/loop-control"); runtime.GOOS != "linux" || os.Geteuid() != 0 || err != nil {
		t.Skip("SKIPPED the comparison with a kernel: a loop mount needs root on Linux")
	}
	dir = t.TempDir()
	Run(t, "mount", "-t", "ext4", "-o", "loop,noatime,nodev,nosuid,errors=remount-ro", image, dir)
	unmount = sync.OnceFunc(func() { Run(t, "umount", dir) })
	t.Cleanup(unmount)
	return dir, unmount
}

// view is what a program can see of a file.
type view struct {
	Mode, UID, GID, Links uint32
	Sec, Nsec             int64
	Major, Minor          uint32
	Target                string
	Data                  [sha256.Size]byte
	Xattrs                map[string]string
}

var modeTypes = map[byte]uint32{
	tar.TypeReg: unix.S_IFREG, tar.TypeDir: unix.S_IFDIR, tar.TypeSymlink: unix.S_IFLNK,
	tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK, tar.TypeFifo: unix.S_IFIFO,
}

// RequireFiles requires dir to hold exactly files, apart from lost+found.
func RequireFiles(t testing.TB, dir string, files []File) {
	t.Helper()
	want := expectedViews(files)
	inodes := map[*view]uint64{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path[len(dir):], "/")
		if err != nil || name == "" || name == "lost+found" {
			return err
		}
		v := want[name]
		require.NotNil(t, v, "unexpected file %q", name)
		got, ino := observe(t, path)
		require.Equal(t, *v, got, "file %q", name)
		if first, ok := inodes[v]; ok {
			require.Equal(t, first, ino, "inode of the hard link %q", name)
		}
		inodes[v] = ino
		delete(want, name)
		return nil
	}))
	require.Empty(t, want, "missing files")
}

func expectedViews(files []File) map[string]*view {
	views := map[string]*view{}
	for _, f := range files {
		if f.Typeflag == tar.TypeLink {
			views[f.Name] = views[f.Linkname]
			views[f.Name].Links++
			continue
		}
		v := &view{
			Mode: modeTypes[f.Typeflag] | uint32(f.Mode), UID: uint32(f.Uid), GID: uint32(f.Gid), Links: 1,
			Sec: f.ModTime.Unix(), Nsec: int64(f.ModTime.Nanosecond()), Major: uint32(f.Devmajor), Minor: uint32(f.Devminor),
			Target: f.Linkname, Data: sha256.Sum256(f.Data), Xattrs: map[string]string{},
		}
		for key, value := range f.PAXRecords {
			v.Xattrs[strings.TrimPrefix(key, xattrPrefix)] = value
		}
		if f.Typeflag == tar.TypeDir {
			v.Links = 2
			if parent := views[filepath.Dir(f.Name)]; parent != nil {
				parent.Links++
			}
		}
		views[f.Name] = v
	}
	return views
}

func observe(t testing.TB, path string) (v view, ino uint64) {
	var st unix.Stat_t
	require.NoError(t, unix.Lstat(path, &st))
	v = view{
		Mode: widen(st.Mode), UID: st.Uid, GID: st.Gid, Links: widen(st.Nlink), Sec: st.Mtim.Sec, Nsec: st.Mtim.Nsec,
		Major: unix.Major(uint64(widen(st.Rdev))), Minor: unix.Minor(uint64(widen(st.Rdev))), Xattrs: map[string]string{},
	}
	var data []byte
	var err error
	switch v.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		data, err = os.ReadFile(path)
	case unix.S_IFLNK:
		v.Target, err = os.Readlink(path)
	}
	require.NoError(t, err)
	v.Data = sha256.Sum256(data)

	buf := make([]byte, 8192)
	n, err := unix.Llistxattr(path, buf)
	require.NoError(t, err)
	for _, name := range strings.FieldsFunc(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if name == "security.selinux" { // the host's label
			continue
		}
		n, err := unix.Lgetxattr(path, name, buf)
		require.NoError(t, err, "attribute %q of %q", name, path)
		v.Xattrs[name] = string(buf[:n])
	}
	return v, st.Ino
}

// widen converts the fields of a stat whose types differ between platforms.
func widen[T uint16 | int32 | uint32 | uint64](n T) uint32 { return uint32(n) }
