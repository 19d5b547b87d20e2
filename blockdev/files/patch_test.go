package files_test

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/files"
)

func (s store) patch(a, b *files.Tree, scope files.Scope) (patch string) {
	for c, err := range files.Diff(s.Context(), a, b, scope) {
		require.NoError(s, err)
		text, err := c.Patch(s.Context())
		require.NoError(s, err)
		patch += text
	}
	require.True(s, utf8.ValidString(patch))
	return patch
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// growTree draws on so few names and lines that two trees have most of them in common.
func growTree(t *testing.T, r *rand.Rand, dir string, depth int) {
	require.NoError(t, os.MkdirAll(dir, 0o755))
	for i, name := range []string{"a", "a b", "m.pyc", "caf\xe9", "é\t\"\\\n", "-- z"} {
		path, content := filepath.Join(dir, name), []byte{}
		for range pick(r, 0, 1, 3, 40) {
			content = append(content, pick(r, "x\n", "x\n", "y \r\n", "\n", "-- a\n", "++ b\n", "\\ No\n", "@@ -1 +1 @@\n", "é", "\r", "diff --git a/a b/a\n")...)
		}
		switch kind := r.IntN(9); {
		case kind == 0 && i > 0: // git has no empty directories
			continue
		case kind == 1 && depth < 2:
			growTree(t, r, path, depth+1)
			continue
		case kind == 2:
			require.NoError(t, os.Symlink(pick(r, "a", "/etc", "caf\xe9", "x\n"), path))
			continue
		case kind == 3:
			content = append(content, pick(r, "\xe9", "\x00", "\x00\x00\x00\x00\x00\x00\x00\x00")...)
		case kind == 4:
			for range r.IntN(300) {
				content = append(content, byte(r.Uint32()))
			}
		}
		require.NoError(t, os.WriteFile(path, content, pick[fs.FileMode](r, 0o644, 0o644, 0o755)))
	}
}

// asGitSees maps each file and link to what git keeps of it.
func asGitSees(t *testing.T, top string) map[string]string {
	seen := map[string]string{}
	require.NoError(t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.IsDir() {
			return err
		}
		content, err := os.Readlink(path)
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(path)
			content = string(data)
		}
		seen[path[len(top):]] = fmt.Sprint(info.Mode()&(fs.ModeType|0o100), " ", content)
		return err
	}))
	return seen
}

func TestAPatchTurnsAnyTreeIntoAnyOther(t *testing.T) {
	const pairs = 100
	r, before, after := rand.New(rand.NewPCG(1, 2)), t.TempDir(), t.TempDir() //nolint:gosec // A seeded test.
	for i := range pairs {
		growTree(t, r, fmt.Sprint(before, "/w/", i), 0)
		growTree(t, r, fmt.Sprint(after, "/w/", i), 0)
	}
	run(t, after, "", "sh", "-c", "seq 700000 >w/long-text")
	s := newStore(t)
	patch := s.patch(s.open(makeDisk(t, before, "16M")), s.open(makeDisk(t, after, "24M")), files.Scope{Path: "/w"})
	require.Greater(t, strings.Count(patch, "\nGIT binary patch\n"), pairs)
	run(t, before+"/w", patch, "git", "apply", "--whitespace=nowarn")
	require.Equal(t, asGitSees(t, after+"/w"), asGitSees(t, before+"/w"))
}

func TestAFileTooLargeForAPatchCanBeExcluded(t *testing.T) {
	before, after := directory(t, "truncate -s 65M huge; echo 1 >next"), directory(t, "truncate -s 66M huge; echo 2 >next")
	s := newStore(t)
	patch := s.patch(s.open(makeDisk(t, before, "4M")), s.open(makeDisk(t, after, "4M")), files.Scope{})
	require.Contains(t, run(t, before, patch, "sh", "-c", "! git apply"), "cannot apply binary patch to 'huge'")
	require.Equal(t, "2\n", run(t, before, patch, "sh", "-c", "git apply --exclude=huge && cat next"))
}

func TestGitIgnoreLeavesOutWhatGitDoes(t *testing.T) {
	const setUp = `echo '*' >.gitignore; mkdir w; cd w; git init -q
		for d in . src src/gen build build/kept docs/a/b logs; do mkdir -p $d; for f in m.py m.pyc keep.pyc note 'x ' '#h' a1 local; do echo 1 >"$d/$f"; done; done
		printf '\xef\xbb\xbf*.pyc\r\n!keep.pyc\n/build/\n!/build/note\ndocs/**/note\nlogs/**\n!logs/m.py\nx\\ \n\\#h\na[!2]\n' >.gitignore
		printf 'gen\n!m.pyc\n/note\n' >src/.gitignore; echo local >.git/info/exclude
		git add .; git add -f build/kept/m.py m.pyc; git add -N -f src/note; git update-index --index-version $version; `
	const edit = `find . -name .git -prune -o -type f ! -name .gitignore -print0 | xargs -0 sed -i s/1/2/; echo 2 | tee new.pyc new.py src/gen/new; rm a1 note; `
	for _, version := range []string{"version=3; ", "version=4; "} {
		before, after := directory(t, version+setUp), directory(t, version+setUp+edit)
		s := newStore(t)
		a, b := s.open(makeDisk(t, before, "4M")), s.open(makeDisk(t, after, "4M"))
		for _, dir := range []string{"", "src/"} {
			var got []string
			for c, err := range files.Diff(t.Context(), a, b, files.Scope{Path: "/w/" + dir, GitIgnore: true}) {
				require.NoError(t, err)
				if !strings.Contains(c.Path, "/.git/") {
					got = append(got, strings.TrimPrefix(c.Path, "/w/"+dir))
				}
			}
			want := run(t, after+"/w/"+dir, "", "sh", "-c", "git --git-dir="+after+"/w/.git --work-tree="+after+"/w ls-files --modified --others --exclude-standard")
			require.ElementsMatch(t, strings.Split(strings.TrimSpace(want), "\n"), got, dir)
			require.Contains(t, got, "m.pyc")
		}
	}

	s := newStore(t)
	for script, class := range map[string]error{"echo text >.git/index": files.ErrInvalid, "truncate -s 2M .gitignore": files.ErrLimit} {
		_, err := gather(s.open(makeDisk(t, directory(t, "mkdir .git; "+script), "4M")).List(t.Context(), files.Scope{GitIgnore: true}))
		require.ErrorIs(t, err, class)
	}
}
