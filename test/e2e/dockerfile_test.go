package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/continuity/sysx"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/repo"
	"aenv/repo/location"
)

var toolFiles = regexp.MustCompile(`^(\./)?(bin|lib|lib64|(tmp|proc|sys|dev|run|var|root)/|var/run|` +
	`usr/bin/(sh|dash|bash|cat|chmod|chown|cp|env|grep|id|install|ln|ls|mkdir|mkfifo|mv|rm|sleep|sort|stat|touch|nc.openbsd)|` +
	`usr/lib(64)?/(.*/)?(ld-linux.*|lib(c|tinfo|selinux|pcre2-8|acl|attr|bsd|md|resolv)\.so.*))$`)

// contextScript makes the context that all cases share.
const contextScript = `umask 022
mkdir -p dir/sub/deep empty ignored src/a src/b 'with space'
for f in a.txt b.txt c.md .hidden dir/one dir/sub/two.txt dir/sub/deep/three src/a/x.go src/b/y.go src/b/y.md ignored/secret 'with space/f g' '[id].txt' skip.log keep.log; do echo "$f" >"$f"; done
printf '#!/bin/sh\necho ran\n' >run.sh
chmod 4755 run.sh; chmod 600 b.txt; chmod 750 dir/sub; chown 1234:5678 c.md
ln -s a.txt link; ln -s dir dirlink; ln -s /etc/passwd dir/absolute; ln -s nowhere dir/dangling; ln dir/one dir/hard
setfattr -n user.color -v red dir/one
printf '%s\n' 'ignored/*' '*.log' '!keep.log' 'Dockerfile*' .dockerignore >.dockerignore
tar -cf plain.tar --owner=7 --group=8 dir
gzip -k plain.tar; xz -k plain.tar; bzip2 -k plain.tar; zstd -qk plain.tar
gzip -c a.txt >text.gz; cp a.txt fake.tar`

// TestDockerfilesGiveWhatBuildahGives builds each case of testdata/dockerfiles.txt twice, and compares the images.
func TestDockerfilesGiveWhatBuildahGives(t *testing.T) {
	if os.Getenv("AENV_TEST_PACKAGES") == "" {
		t.Skip("SKIPPED: it is slow and needs buildah; `make test-docker` runs it")
	}
	u, registry := newCLIUser(t), registrytest.New(t).Host
	files := map[string]string{"etc/hosts": "", "etc/resolv.conf": "", "etc/hostname": "", "run/svc/seed": "seed", "home/user/.keep": "",
		"etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\nuser:x:1500:1500::/home/user:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
		"etc/group":  "root:x:0:\napp:x:1001:\nstaff:x:50:app\nuser:x:1500:\n"}
	pushPartOfBase(t, registry+"/plain:v1", toolFiles, v1.Config{Env: []string{"PATH=/usr/bin", "FILE=a.txt"}}, files)
	pushPartOfBase(t, registry+"/configured:v1", toolFiles, v1.Config{
		Env: []string{"PATH=/usr/bin", "A=base"}, User: "app", WorkingDir: "/tmp", Shell: []string{"bash", "-c"}, Entrypoint: []string{"env"}, Cmd: []string{"true"},
		Healthcheck: &v1.HealthConfig{Test: []string{"CMD", "env"}},
	}, files)
	pushPartOfBase(t, registry+"/onbuild:v1", toolFiles, v1.Config{Env: []string{"PATH=/usr/bin"}, OnBuild: []string{"COPY c.md /", "RUN echo triggered >/t"}}, files)
	context := u.path("context")
	require.NoError(t, os.Mkdir(context, 0o755))
	output(t, "env", "-C", context, "bash", "-ec", contextScript)
	site := serveHTTP(t, newInternet(t), siteA+":80", http.FileServer(http.Dir(context)).ServeHTTP)
	u.write("token", "hunter2", 0o600)
	spell := strings.NewReplacer("PLAIN", registry+"/plain:v1", "REGISTRY", registry, "SITE", "http://"+site, "TOKEN", u.path("token")).Replace

	t.Run("its archives are imported as images", func(t *testing.T) {
		buildah := newBuildah(t)
		u.write("archived", spell("FROM REGISTRY/configured:v1\nCOPY dir /to\n"), 0o644)
		wantTree, wantConfig := buildWithBuildah(t, buildah, u.path("archived"), context, nil)
		buildah("push", "built", "docker-archive:"+u.path("image.tar")+":app:v1")
		buildah("push", "built", "oci-archive:"+u.path("oci.tar"))
		for _, name := range []string{"image.tar", "oci.tar"} {
			u.node.aenvRepo(t, "import", u.path(name), name)
			gotTree, gotConfig := u.node.openTemplate(t, name)
			require.Equal(t, wantConfig.Entrypoint, gotConfig.Entrypoint)
			require.Equal(t, describeTree(t, wantTree), describeTree(t, gotTree))
		}
	})

	text, err := os.ReadFile("testdata/dockerfiles.txt")
	require.NoError(t, err)
	cases := strings.Split(spell(string(text)), "\n== ")[1:]
	require.GreaterOrEqual(t, len(cases), 60)
	for i, c := range cases {
		head, body, _ := strings.Cut(c, "\n")
		title, flags, _ := strings.Cut(head, " | ")
		ours, theirs, _ := strings.Cut(body, "\n-- for buildah\n")
		t.Run(title, func(t *testing.T) {
			t.Parallel()
			u, name := u.in(t), fmt.Sprint("case", i)
			write := func(suffix, text string) string {
				if !regexp.MustCompile(`(?m)^FROM `).MatchString(text) {
					text = spell("FROM PLAIN\n") + text
				}
				u.write(name+suffix, text+"\n", 0o644)
				return u.path(name + suffix)
			}
			wantTree, wantConfig := buildWithBuildah(t, newBuildah(t), write(".theirs", cmp.Or(theirs, ours)), context, strings.Fields(flags))
			u.ok(append([]string{"build", write(".ours", ours), context, "--name", name, "--cpu", "1", "--mem", "192", "--start-cmd", ""}, strings.Fields(flags)...)...)
			gotTree, gotConfig := u.node.openTemplate(t, name)
			require.Equal(t, wantConfig, gotConfig)
			require.Equal(t, describeTree(t, wantTree), describeTree(t, gotTree))
		})
	}
}

func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s %q: %s%s", program, args, out, &stderr)
	return strings.TrimSpace(string(out))
}

// newBuildah returns the program, with storage of its own.
func newBuildah(t *testing.T) func(args ...string) string {
	dir := t.TempDir()
	return func(args ...string) string {
		return output(t, "buildah", append([]string{"--root", dir + "/root", "--runroot", dir + "/run", "--storage-driver", "vfs"}, args...)...)
	}
}

func buildWithBuildah(t *testing.T, buildah func(...string) string, file, context string, flags []string) (tree string, _ repo.Image) {
	buildah(slices.Concat([]string{"build", "--isolation=chroot", "--format=docker", "--tls-verify=false", "--tag=built", "--file", file}, flags, []string{context})...)
	var built struct{ Docker struct{ Config v1.Config } }
	require.NoError(t, json.Unmarshal([]byte(buildah("inspect", "--type=image", "built")), &built))
	c := built.Docker.Config
	return buildah("mount", buildah("from", "--pull-never", "built")), normalized(repo.Image{
		Env: c.Env, User: c.User, WorkDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd, Shell: c.Shell, OnBuild: c.OnBuild,
		Health: cmp.Or(c.Healthcheck, new(v1.HealthConfig)).Test,
	})
}

// normalized leaves what a Dockerfile sets, and spells each default one way.
func normalized(in repo.Image) repo.Image {
	list := func(words []string) []string { return append([]string{}, words...) }
	return repo.Image{
		Env: slices.Sorted(slices.Values(in.Env)), User: cmp.Or(in.User, "root"), WorkDir: filepath.Join("/", in.WorkDir),
		Entrypoint: list(in.Entrypoint), Cmd: list(in.Cmd), Shell: list(in.Shell), OnBuild: list(in.OnBuild), Health: list(in.Health),
	}
}

// openTemplate has the host's kernel mount a template's disk.
func (n *node) openTemplate(t *testing.T, name string) (tree string, _ repo.Image) {
	disk, tree := filepath.Join(t.TempDir(), "disk"), t.TempDir()
	n.aenvRepo(t, "export", name, disk)
	output(t, "mount", "-o", "loop", disk, tree)
	t.Cleanup(func() { output(t, "umount", tree) })
	r, err := location.Open(t.Context(), n.repo())
	require.NoError(t, err)
	ref, err := r.Resolve(t.Context(), name)
	require.NoError(t, err)
	m, err := r.Manifest(t.Context(), ref.Manifest)
	require.NoError(t, err)
	return tree, normalized(*m.Image)
}

// describeTree lists every file but the disk's own and those of the account "user", which a template gets.
func describeTree(t *testing.T, root string) (lines []string) {
	_, noShell := os.Lstat(root + "/bin")
	first := map[uint64]string{}
	require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		name := strings.TrimPrefix(path, root)
		if err != nil || name == "" {
			return err
		} else if name == "/lost+found" || name == "/etc/sudoers.d" || noShell != nil && (name == "/etc" || name == "/home") {
			return fs.SkipDir
		}
		stat := info.Sys().(*syscall.Stat_t)
		line := fmt.Sprintf("%s %s %d:%d", name, info.Mode(), stat.Uid, stat.Gid)
		if target, err := os.Readlink(path); err == nil {
			line += " -> " + target
		} else if info.Mode().IsRegular() {
			content, err := os.ReadFile(path)
			require.NoError(t, err)
			if len(content) > 400 {
				content = []byte(repo.Sum(content).Hex())
			}
			first[stat.Ino] = cmp.Or(first[stat.Ino], name)
			line += fmt.Sprintf(" %q, first named %s", content, first[stat.Ino])
		}
		attributes, err := sysx.LListxattr(path)
		for _, attribute := range slices.Sorted(slices.Values(attributes)) {
			value, _ := sysx.LGetxattr(path, attribute)
			line += fmt.Sprintf(" %s=%q", attribute, value)
		}
		lines = append(lines, line)
		return err
	}))
	return lines
}
