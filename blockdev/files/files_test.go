package files_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/blockdev/files"
	"aenv/repo"
)

const variety = `mkdir -p a/b many empty; echo text >a/b/c; : >nothing; ln a/b/c hard; mkfifo fifo
	seq 700000 >large; chmod 4750 large; touch -d '2031-02-03 04:05:06' large
	for i in {1..700}; do echo $i >many/name-$i; done
	for i in {0..400}; do printf $i | dd of=sparse bs=8k seek=$((i * 3)) status=none; done; truncate -s 80M sparse; echo end >>sparse
	ln -s a/b short; ln -s $(printf 'long/%.0s' {1..40}) long; echo odd >$'new\nline \xff'`

func TestATreeEqualsWhatItWasMadeFrom(t *testing.T) {
	dir := directory(t, variety)
	archive := filepath.Join(t.TempDir(), "root.tar")
	run(t, dir, "", "tar", "-Scf", archive, ".")
	sources := map[string]string{"our own": "tar:" + archive}
	for _, options := range []string{"-b 4096", "-b 1024 -O ^64bit,^metadata_csum", "-b 1024 -O none,filetype,large_file", "-b 1024 -g 256 -N 1400 -O meta_bg,^resize_inode,^flex_bg,^has_journal"} {
		sources[options] = makeDisk(t, dir, "32M", strings.Fields(options)...)
	}
	run(t, "/", "", "e2fsck", "-fyD", sources["-b 4096"]) // which gives directories their hash indexes
	for name, source := range sources {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			tree := s.open(source)
			all, err := gather(tree.List(t.Context(), files.Scope{}))
			require.NoError(t, err)
			all = slices.DeleteFunc(all, func(f *files.File) bool { return f.Path == "/lost+found" })
			require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, _ error) error {
				if path == dir {
					return nil
				}
				got, want := all[0], info.Sys().(*syscall.Stat_t)
				require.Equal(t, path[len(dir):], got.Path)
				require.EqualValues(t, want.Mode&0o7777, got.Mode, path)
				require.Equal(t, []any{want.Uid, want.Gid, info.ModTime().Unix()}, []any{got.UID, got.GID, got.Modified.Unix()}, path)
				kinds := map[fs.FileMode]string{0: files.Regular, fs.ModeDir: files.Directory, fs.ModeSymlink: files.Symlink, fs.ModeNamedPipe: files.FIFO}
				require.Equal(t, kinds[info.Mode().Type()], got.Type, path)
				target, _ := os.Readlink(path)
				require.Equal(t, target, got.Target)
				if all = all[1:]; got.Type == files.Regular {
					data, err := os.ReadFile(path)
					require.NoError(t, err)
					require.True(t, string(data) == s.read(tree, got.Path), path)
				}
				return nil
			}))
			require.Empty(t, all)
		})
	}
}

func TestPathsStayInsideTheTree(t *testing.T) {
	s := newStore(t)
	tree := s.open(makeDisk(t, directory(t, `mkdir -p etc a/b; echo inside >etc/passwd
		ln -s /etc/passwd a/absolute; ln -s ../../../../etc a/b/up; ln -s loop loop; ln -s /proc/version host`), "4M"))
	for _, path := range []string{"etc/passwd", "/a/absolute", "a/b/up/passwd", "../../etc/./passwd", "a/b/up/../etc//passwd"} {
		require.Equal(t, "inside\n", s.read(tree, path), path)
	}
	for path, class := range map[string]error{
		"host": fs.ErrNotExist, "etc/passwd/x": fs.ErrNotExist, "loop": files.ErrLimit, "etc": files.ErrInvalid, strings.Repeat("x", 5000): files.ErrInvalid,
	} {
		_, err := tree.Read(t.Context(), path)
		require.ErrorIs(t, err, class, path)
	}
	require.Equal(t, []string{"/a/absolute", "/a/b"}, s.paths(tree, files.Scope{Path: "a", Shallow: true}))
	require.Equal(t, []string{"/a/b/up"}, s.paths(tree, files.Scope{Path: "a/b/up"}))
	require.Equal(t, []string{"/a/b/up/passwd"}, s.paths(tree, files.Scope{Path: "a/b/up/"}))
	for _, path := range []string{"", "/a"} {
		all := s.paths(tree, files.Scope{Path: path})
		for i, after := range all {
			require.Equal(t, all[i+1:], append([]string{}, s.paths(tree, files.Scope{Path: path, After: after})...))
		}
	}
}

func TestDiffGoesByContentAndGitAppliesIt(t *testing.T) {
	const setUp = `mkdir -p w/gone w/kept; cd w; seq 100 >edited; echo aaaa >forged; echo x >touched; printf '\0' >script; echo x >gone/file
		echo x >becomes-link; ln -s one link; echo x >kept/same; truncate -s 1M holes; `
	const edit = `sed -i 's/^50$/fifty/' edited; echo bbbb >forged; chmod +x script; rm -r gone becomes-link; ln -s kept becomes-link; ln -sfn two link
		mkdir new .git; : >.git/index; chmod 700 .; printf 'no newline' >'new/a b'; : >new/empty; echo x >$'new/x\n--- "é'; head -c 1M /dev/zero >holes; `
	const backdate = `find . -exec touch -hd 2020-01-01 {} +; `
	before, after := directory(t, setUp+backdate), directory(t, setUp+edit+backdate+"touch touched")
	s := newStore(t)
	a, b := s.open(makeDisk(t, before, "4M")), s.open(makeDisk(t, after, "8M", "-b", "4096"))
	require.Equal(t, []string{
		"attributes /w", "added /w/.git", "added /w/.git/index", "modified /w/becomes-link", "modified /w/edited", "modified /w/forged", "deleted /w/gone", "deleted /w/gone/file", "modified /w/link",
		"added /w/new", "added /w/new/a b", "added /w/new/empty", "added /w/new/x\n--- \"é", "attributes /w/script",
	}, s.changes(a, b, files.Scope{Path: "/w"}))
	require.Empty(t, s.changes(b, b, files.Scope{}))

	run(t, before+"/w", s.patch(a, b, files.Scope{Path: "/w"}), "git", "apply")
	require.NoError(t, os.RemoveAll(after+"/w/.git"))
	run(t, "/", "", "git", "diff", "--no-index", "--exit-code", before+"/w", after+"/w")
}

type counted struct {
	repo.ChunkSource
	bytes int
}

func (c *counted) ReadChunks(ctx context.Context, chunks []repo.Chunk) ([][]byte, error) {
	if len(chunks) > 1 { // as a file's data is, and its metadata is not
		for _, chunk := range chunks {
			c.bytes += int(chunk.Size)
		}
	}
	return c.ChunkSource.ReadChunks(ctx, chunks)
}

func TestDiffReadsOnlyWhatMayDiffer(t *testing.T) {
	s := newStore(t)
	disk := makeDisk(t, directory(t, "seq 2000000 >large"), "32M", "-b", "4096")
	source := &counted{ChunkSource: s.repo}
	open := func(disk string) *files.Tree {
		tree, err := files.Open(t.Context(), s.repo.NewReader(source), s.manifest(disk), "")
		require.NoError(t, err)
		return tree
	}
	require.Equal(t, []string{"added /new"}, s.changes(open(disk), open(change(t, disk, "mkdir new")), files.Scope{}))
	require.LessOrEqual(t, source.bytes, 2<<20)
	require.Equal(t, []string{"modified /large"}, s.changes(open(disk), open(change(t, disk, "zap_block -f large -o 9 -l 1 3000")), files.Scope{}))
	require.LessOrEqual(t, source.bytes, 4<<20)
}

func TestTheJournalIsReplayed(t *testing.T) {
	for _, c := range []struct{ features, journal string }{
		{"^64bit,^metadata_csum", "jo"}, {"64bit,^metadata_csum", "jo"}, {"64bit,metadata_csum", "jo -c -v 3"}, {"^64bit,metadata_csum", "jo -c -v 2"},
	} {
		s := newStore(t)
		dir := directory(t, `for name in escaped later open revoked; do printf %4096s old >$name; done`)
		disk := makeDisk(t, dir, "16M", "-b", "4096", "-O", c.features)
		block := func(name string) string {
			lines := strings.Fields(run(t, "/", "", "debugfs", "-R", "bmap "+name+" 0", disk))
			return lines[len(lines)-1]
		}
		data := directory(t, `printf %8192s first >first; printf %4096s second >second; printf '\xc0\x3b\x39\x98%4092s' magic >magic`)
		logged := change(t, disk, strings.Join([]string{
			c.journal, "jw -b " + block("later") + "," + block("revoked") + " " + data + "/first", "jw -b " + block("later") + " " + data + "/second",
			"jw -b " + block("escaped") + " " + data + "/magic", "jw -r " + block("revoked"), "jw -c -b " + block("open") + " " + data + "/second", "jc",
		}, "\n"))
		tree := s.open(logged)
		for name, want := range map[string]string{"later": "second", "revoked": "old", "open": "old", "escaped": "\xc0\x3b\x39\x98magic"} {
			require.Equal(t, want, strings.ReplaceAll(s.read(tree, name), " ", ""), "%s with %v", name, c)
		}
		require.Equal(t, []string{"modified /escaped", "modified /later"}, s.changes(s.open(disk), tree, files.Scope{}))
	}
}

func TestHostileFileSystemsAreRefusedByName(t *testing.T) {
	s := newStore(t)
	disk := makeDisk(t, directory(t, "mkdir -p a/b; seq 5000 >a/file; echo x >a/other; ln -s x link"), "4M", "-b", "1024", "-O", "^metadata_csum")
	for commands, cause := range map[string]string{
		"zap_block -o 56 -l 2 1":          "not ext2, ext3 or ext4",
		"ssv blocks_count 99999999":       "do not fit the disk",
		"ssv log_block_size 30":           "impossible sizes",
		"ssv feature_incompat 0x800002c2": "unknown features 0x80000000",
		"link a a/b/again":                "has a second name",
		"link link a/b/x\nlink link a/b/y\nzap_block -f a/b -o 44 -l 1 -p 120 0": `the name "x" twice`,
		"link a/b a/twin":                            "has a second name",
		"feature -has_journal needs_recovery":        "journal that it does not have",
		"sif a/file links_count 0":                   "is unused",
		"sif a/file size 0x7fffffffffffffff":         "impossible type or size",
		"sif a/file block[5] 99999999":               "outside the disk",
		"sif a/file block[1] 0x90004":                "extent tree is malformed",
		"sif a/file flags 0x80800":                   "encrypted files",
		"sif link size 70000":                        "a link of 70000 bytes",
		"zap_block -f a -o 4 -l 2 -p 1 0":            "impossible length",
		"zap_block -f a -o 32 -l 1 -p 47 0":          "impossible name",
		"set_bg 0 inode_table 4000000":               "lie outside",
		"feature needs_recovery\nzap_block -f <8> 0": "replay the journal",
	} {
		tree, err := s.try(change(t, disk, commands))
		if err == nil {
			_, err = gather(files.Diff(t.Context(), s.open(disk), tree, files.Scope{}))
		}
		require.ErrorIs(t, err, files.ErrFormat, commands)
		require.ErrorContains(t, err, cause, commands)
	}

	// Every pointer of one block leads to that block, which makes 16 GiB of a disk of 4 MiB.
	plain := makeDisk(t, directory(t, ": >pointers"), "4M", "-O", "none", "-b", "1024")
	bomb := change(t, plain, "sif pointers block[TIND] 3000\nsif pointers size 0x400000000")
	run(t, "/", strings.Repeat("\xb8\x0b\x00\x00", 256), "dd", "of="+bomb, "bs=1024", "seek=3000", "conv=notrunc")
	_, err := s.open(bomb).Read(t.Context(), "pointers")
	require.ErrorIs(t, err, files.ErrLimit)

	twins := s.open(change(t, disk, "link a/b a/twin"))
	_, err = gather(twins.List(t.Context(), files.Scope{After: "/a/other"}))
	require.ErrorContains(t, err, "has a second name", "also on a page that has only one of them")

	huge := s.open(change(t, disk, "sif a/file size 0x10000000000"))
	require.Empty(t, s.changes(huge, huge, files.Scope{}), "a hole of 1 TiB takes no time")
}

func TestOnlyAFlushedGuestCountsAsFlushed(t *testing.T) {
	s := newStore(t)
	m := s.manifest(makeDisk(t, t.TempDir(), "4M"))
	for machine, want := range map[*repo.Machine]bool{nil: true, {Flushed: true}: true, {}: false} {
		m.Machine = machine
		tree, err := files.Open(t.Context(), files.NewReader(s.repo), m, "")
		require.NoError(t, err)
		require.Equal(t, want, tree.Flushed)
	}
	_, err := files.Open(t.Context(), files.NewReader(s.repo), m, "memory")
	require.ErrorIs(t, err, files.ErrInvalid)
}
