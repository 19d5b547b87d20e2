package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/server/api"
)

// tinyImage imports an image of executable files, where a content of "->x" is a link to x.
func tinyImage(t *testing.T, n *node, name string, files map[string]string) {
	t.Helper()
	var image bytes.Buffer
	w := tar.NewWriter(&image)
	for path, content := range files {
		header := &tar.Header{Name: path, Mode: 0o755, Size: int64(len(content))}
		if target, ok := strings.CutPrefix(content, "->"); ok {
			header, content = &tar.Header{Name: path, Mode: 0o777, Typeflag: tar.TypeSymlink, Linkname: target}, ""
		}
		require.NoError(t, w.WriteHeader(header))
		_, err := io.WriteString(w, content)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	path := filepath.Join(t.TempDir(), "image.tar")
	require.NoError(t, os.WriteFile(path, image.Bytes(), 0o600))
	n.aenvRepo(t, "import", "tar:"+path, name)
}

func (b *box) guestDaemon() *guest.Daemon {
	return guest.NewDaemon(b.node.Transport(b.Sandbox), b.EnvdAccessToken)
}

// outputAs returns all that a script prints, whether or not it succeeds.
func (b *box) outputAs(user, script string) string {
	b.t.Helper()
	result, err := b.guestDaemon().Run(b.t.Context(), guest.Command{Script: script, User: user, Timeout: patience})
	require.NoError(b.t, err, script)
	return strings.TrimSpace(result.Stdout + result.Stderr)
}

func TestImageWithoutAShell(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	tinyImage(t, n, "shell-less", map[string]string{"data": "payload\n"})
	b := n.create(t, "shell-less")
	d, ctx := b.guestDaemon(), t.Context()

	require.Equal(t, "0 PAYLOAD nameserver 169.254.0.22", b.run(`echo $(id -u) $(tr a-z A-Z </data) $(cat /etc/resolv.conf)`))
	require.Equal(t, "data dev etc lib lost+found proc run sys tmp", b.run(`echo $(ls /)`), "the stand-ins stay off the disk")
	result, err := d.Run(ctx, guest.Command{Args: []string{"cat", "/data"}})
	require.NoError(t, err)
	require.Equal(t, "payload\n", result.Stdout)

	require.NoError(t, d.AddUser(ctx, guest.Account{Name: "user", Sudo: true}))
	require.NoError(t, d.AddUser(ctx, guest.Account{Name: "plain"}))
	require.Equal(t, "user /home/user root", b.run(`echo $(whoami) $PWD $(sudo whoami)`))
	require.Equal(t, "sudo: plain is not in the sudoers file", b.outputAs("plain", "sudo whoami"))
	require.Equal(t, "[] [1] [2] /root user\nuid=1001(plain) gid=1001(plain) groups=1001(plain)\n/home/plain\na  b;\n5", b.run(`export A=1
		echo "[$(sudo sh -c 'echo $A')]" "[$(sudo -E sh -c 'echo $A')]" "$(sudo -n A=2 sh -c 'echo [$A] $HOME $SUDO_USER')"
		sudo -Hu plain id; sudo -u plain -i pwd; sudo -s echo 'a  b;'; sudo sh -c 'exit 5'; echo $?`))

	b.run(`httpd -p 127.0.0.1:8004 -h / && httpd -p '[::1]:8006' -h /`)
	b.pause()
	b.resume()
	for port, want := range map[string]string{"8004": "payload", "8006": "payload", "8000": "port is not open"} {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://guest/data", nil)
		require.NoError(t, err)
		req.Header.Set(api.HeaderSandboxPort, port)
		resp, err := n.Transport(b.Sandbox).RoundTrip(req)
		require.NoError(t, err)
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, errors.Join(err, resp.Body.Close()))
		require.Contains(t, string(body), want, "a server on localhost only")
	}

	p, err := d.Start(ctx, guest.Command{Terminal: &guest.Size{Cols: 90, Rows: 30}, Timeout: patience})
	require.NoError(t, err)
	// Until it has started its program, the child of an interactive shell ignores SIGTERM.
	require.NoError(t, d.SendKeys(ctx, p.PID, []byte("sleep 600 & kill -KILL %1; echo $((6*7)) $(stty size) $(sudo whoami); wait; exit 3\r")))
	var screen strings.Builder
	exit, err := p.Wait(&screen, nil)
	require.NoError(t, err)
	require.Contains(t, screen.String(), "42 30 90 root")
	require.NotContains(t, screen.String(), "job control")
	require.Equal(t, 3, exit.Code)

	b.pause()
	_, err = d.Stat(ctx, "", "/data")
	require.ErrorIs(t, err, guest.ErrGone)
}

func TestImageWithoutBashOrSudo(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	busybox, err := os.ReadFile(filepath.Join(assets, "kernel", "busybox"))
	require.NoError(t, err)
	tinyImage(t, n, "like-alpine", map[string]string{
		"bin/busybox": string(busybox), "bin/sh": "->busybox", "usr/bin/id": "->/bin/busybox",
		"opt/bin/tool": "#!/bin/sh\necho tool\n", "etc/resolv.conf": "->../run/systemd/resolve/stub-resolv.conf",
		"etc/passwd":  "root:x:0:0:root:/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n",
		"etc/profile": "export PATH=/usr/bin:/bin\nfor script in /etc/profile.d/*.sh; do . $script; done\n",
	})
	b := n.createWith(t, api.NewSandbox{TemplateID: "like-alpine", Timeout: anHour, EnvVars: map[string]string{"PATH": "/opt/bin:/usr/bin:/bin"}})
	require.Equal(t, "tool /opt/bin:/usr/bin:/bin nameserver 169.254.0.22 sudo", b.run(`echo $(tool) $PATH $(cat /etc/resolv.conf) $(ls /run/aenv/bin)`))

	require.NoError(t, b.guestDaemon().AddUser(t.Context(), guest.Account{Name: "user", Sudo: true}))
	require.Equal(t, "1001 0 tool", b.run(`echo $(id -u) $(sudo id -u) $(sudo tool)`))
	// A package manager renames its file into place.
	require.Equal(t, "tool", b.outputAs("root", `cp /opt/bin/tool /usr/bin/sudo.new; mv /usr/bin/sudo.new /usr/bin/sudo; sudo`))
}

func TestGuestOfTheBaseImage(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).createWith(t, api.NewSandbox{TemplateID: "base", Timeout: anHour, EnvVars: map[string]string{"A": "1", "PATH": "/opt/bin:/usr/sbin:/usr/bin"}})
	d, ctx := b.guestDaemon(), t.Context()

	require.NoError(t, d.AddUser(ctx, guest.Account{Name: "second", Sudo: true}))
	require.Equal(t, "root", b.outputAs("second", "sudo -n whoami"), "the real sudo")
	require.Empty(t, b.outputAs("root", "pwck -rq; grpck -r; ls /run/aenv/bin 2>/dev/null"))
	require.Equal(t, "loaded", b.outputAs("second", `rm .profile; echo '. /etc/profile; echo loaded' >.bashrc; bash -lc :`))
	require.Contains(t, b.run(`curl -sf localhost:49983/envs`), `"A":"1"`)
	require.Equal(t, "401", b.run(`curl -so /dev/null -w '%{http_code}' localhost:49983/files?path=/etc/shadow`))

	require.Empty(t, b.outputAs("root", "cp /usr/share/base-files/profile /etc/profile"))
	require.Equal(t, "/opt/bin:/usr/sbin:/usr/bin", b.run("echo $PATH"), "after the distribution's own profile")
}
