package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/location"
)

// derive names a snapshot of parent with another kernel, as a node would commit it.
func (u *user) derive(parent, name, kernel string) repo.Digest {
	r, err := location.Open(u.Context(), u.path("repo"))
	require.NoError(u, err)
	ref, m, err := resolve(u.Context(), r, parent)
	require.NoError(u, err)
	m.Parent, m.Machine = ref.Manifest, &repo.Machine{Kernel: kernel}
	m.Volumes = append(m.Volumes[:1], repo.Volume{Name: repo.MemoryVolume, Size: 8192})
	w := r.NewWriter(u.Context(), repo.WriterOptions{})
	defer w.Close()
	d, err := w.Commit(m)
	require.NoError(u, err)
	u.ok("tag " + d.String() + " " + name)
	return d
}

func TestDu(t *testing.T) {
	u := newUser(t)
	require.Contains(t, u.ok("du"), "no name needs 0 B")
	u.image("in", 1<<20)
	u.ok("import in a")
	u.ok("tag a b")
	require.Regexp(t, `(?s)FREES  NAME\n +1.0 MiB +1.0 MiB +1.0 MiB +0 B  a\n.* 2.0 MiB +1.0 MiB +1.0 MiB  \(all 2 together\)\n`, u.ok("du"))
	usage := decode[repo.Usage](u, u.ok("du a --json"))
	require.Equal(t, u.bytes("repo"), usage.StoreBytes)
	require.Zero(t, usage.Total.FreedBytes)
	u.ok("rm a b")
	require.Contains(t, u.ok("du"), "no name needs 1.0 MiB")
	u.fails(1, "du a", `no name "a"`)
}

func TestLog(t *testing.T) {
	u := newUser(t)
	require.Equal(t, "[]\n", u.ok("log --json"))
	u.image("in", 4096)
	u.ok("import in base")
	u.ok("tag base base:v1")
	middle := u.derive("base", "middle", "1")
	u.derive("middle", "leaf", "2")
	u.derive("base", "side", "3")
	u.ok("rm middle")
	tree := func(line string) (rows []string) {
		for _, row := range strings.Split(strings.TrimSpace(u.ok(line)), "\n")[1:] {
			rows = append(rows, row[14:23]+row[46:])
		}
		return rows
	}
	require.Equal(t, []string{"image    base, base:v1", "snapshot ├─ (no name)", "snapshot │  ↳ leaf", "snapshot └─ side"}, tree("log"))
	require.Equal(t, []string{"image    base, base:v1", "snapshot ↳ (no name)", "snapshot ↳ leaf"}, tree("log "+middle.String()))

	require.NoError(t, os.Remove(u.path("repo/manifests/"+middle.Hex()[:3]+"/"+middle.Hex())))
	require.Equal(t, []string{"gone     (gone)", "snapshot ↳ leaf"}, tree("log leaf"))
	nodes := decode[[]map[string]any](u, u.ok("log leaf --json"))
	require.Equal(t, map[string]any{"manifest": middle.String(), "kind": "gone", "names": []any{}, "depth": 0.0}, nodes[0])
	require.Equal(t, middle.String(), nodes[1]["parent"])
	require.Contains(t, nodes[1], "time")
	u.fails(1, "log nothing", `no name "nothing"`)
}

func TestDiff(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 1<<20)
	u.ok("import in a")
	data[70000]++
	data[70009]++
	u.write("in", data)
	u.ok("import in b --size 2M")
	require.Regexp(t, `size 1048576 -> 2097152\n.*2 bytes changed, in 1 range of 10 B in all\n.*\n +70000 +10 +2\n$`, u.ok("diff a b"))
	require.NotContains(t, u.ok("diff a b --summary"), "70000")
	c := decode[comparison](u, u.fails(1, "diff a b --json --exit-code", "a and b differ"))
	require.Equal(t, []repo.Difference{{Offset: 70000, Length: 10, Changed: 2}}, c.Volumes[0].Ranges)
	require.Equal(t, "Volume rootfs: equal\n", u.ok("diff a a --exit-code"))

	u.derive("a", "one", "6.1")
	u.derive("a", "two", "6.2")
	require.Equal(t, "machine.kernel: \"6.1\" -> \"6.2\"\nVolume rootfs: equal\nVolume memory: equal\n", u.fails(1, "diff one two --exit-code"))
	require.Regexp(t, `(?s)machine.kernel: \(none\) -> "6.1".*Volume memory: only in one\n`, u.ok("diff a one"))
}

func TestRepairFrom(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 1<<20)
	digest := u.json("import in base").Manifest
	u.ok("init empty")
	u.ok("init remote")
	u.ok("--repo remote import in elsewhere")
	require.NotContains(t, u.ok("verify --repair-from empty"), "Fetched")
	for pack := range u.files("repo/packs") {
		stored := u.read("repo/packs/" + pack)
		stored[5000] ^= 1
		u.write("repo/packs/"+pack, stored)
	}
	require.Contains(t, u.fails(1, "verify "+digest, "--repair-from"), "Affects: "+digest)
	u.fails(1, "verify --repair-from nowhere", "not a repository")
	require.Contains(t, u.fails(1, "verify --repair-from empty", "cannot supply"), "Affects: base")
	require.Regexp(t, `^Mended: packs/.*\n  Affected: base\nFetched 64 KiB from .*\nChecked 1 name.*no damage\n$`, u.ok("verify --repair-from remote"))
	u.same(data, []byte(u.ok("export "+digest+" -")))
}
