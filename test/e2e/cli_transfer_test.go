package e2e

import (
	"crypto/rand"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// cliListing is a script that describes the tree in its working directory.
const cliListing = `{ find . -type f -printf '%p %m %Ts\n' -exec sha256sum {} + -o -printf '%p %y %m %l\n'; } | LC_ALL=C sort`

func (u *cliUser) listing(dir string) string {
	u.Helper()
	cmd := exec.Command("sh", "-ec", cliListing)
	cmd.Dir = u.path(dir)
	out, err := cmd.Output()
	require.NoError(u, err)
	return strings.TrimSpace(string(out))
}

func TestCLITransfers(t *testing.T) {
	t.Parallel()
	u := newCLIUser(t)
	id := u.start()
	large := make([]byte, 4<<20)
	_, _ = rand.Read(large)
	u.write("project/run.sh", "#!/bin/sh\necho ran", 0o755)
	u.write("project/.hidden/a b'$é", "private", 0o600)
	u.write("project/data/large", string(large), 0o444)
	require.NoError(t, os.Mkdir(u.path("project/empty"), 0o710))
	require.NoError(t, os.Link(u.path("project/run.sh"), u.path("project/same.sh")))
	require.NoError(t, os.Symlink("../run.sh", u.path("project/data/link")))
	require.NoError(t, os.Symlink("/etc/passwd", u.path("project/absolute")))
	want := u.listing("project")

	require.Regexp(t, `Uploaded 6 files, 4.0 MiB, to /home/user/project\r\n$`, u.onTerminal("upload", id, "project").end(0))
	require.Equal(t, want, u.sh(id, "cd project; "+cliListing))
	require.Equal(t, "ran\nuser", u.sh(id, "project/data/link; find project -printf '%u\n' | sort -u"))
	require.Equal(t, "back/project", u.ok("download", id, "project", "back/"))
	require.Equal(t, want, u.listing("back/project"))

	u.sh(id, "echo changed >project/run.sh; chmod 4755 project/run.sh")
	u.fails(1, "exists already; --force replaces it", "download", id, "project", "back")
	require.Equal(t, want, u.listing("back/project"))
	u.ok("download", "--force", id, "~/project/run.sh", "back/project")
	info, err := os.Stat(u.path("back/project/run.sh"))
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o755), info.Mode(), "nothing arrives setuid")
	require.EqualValues(t, len("changed\n"), info.Size())

	require.Equal(t, "/opt/new/tool", u.ok("upload", "-u", "root", id, "project/run.sh", "/opt/new/tool"))
	require.Equal(t, "/tmp/flat", u.ok("upload", id, "project/.hidden/.", "/tmp/flat/"))
	require.Zero(t, u.run("piped", "upload", id, "-", "/tmp/flat/piped").code)
	require.Equal(t, "root 755\na b'$é\npiped", u.sh(id, "stat -c '%U %a' /opt/new/tool; ls --literal /tmp/flat"))
	require.Equal(t, "piped", u.ok("download", id, "/tmp/flat/piped", "-"))
	u.ok("download", id, "/tmp/flat/.", "contents")
	require.FileExists(t, u.path("contents/piped"))

	u.fails(1, "absent: no such file", "upload", id, "absent")
	u.fails(1, "has no /home/user/absent", "download", id, "absent")
}
