package main

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo"
)

func TestFlippedBit(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 12<<20)
	u.ok("import in base")
	u.ok("tag base alias")
	packs := u.files("repo/packs")
	pack := "packs/" + slices.MaxFunc(slices.Collect(maps.Keys(packs)), func(a, b string) int { return int(packs[a] - packs[b]) })
	u.image("other", 4096)
	u.ok("import other sound")
	u.ok("init remote")
	stored := u.read("repo/" + pack)
	stored[9<<20] ^= 1
	u.write("repo/"+pack, stored)

	u.write("existing", []byte("old"))
	before := u.files("")
	u.fails(1, "export base existing", pack, "aenv-repo verify")
	u.fails(1, "export base new", pack)
	require.Equal(t, before, u.files(""))
	streamed := u.fails(1, "export base -", pack)
	require.True(t, len(streamed) < len(data) && bytes.HasPrefix(data, []byte(streamed)))
	u.fails(1, "push base remote", pack)
	require.Empty(t, u.names("--repo remote"))

	require.Regexp(t, "Damaged: "+pack+": .*\n  Affects: alias, base\n", u.fails(1, "verify", pack))
	report := decode[repo.Report](u, u.fails(1, "verify --json base", pack))
	require.Len(t, report.Damage, 1)
	require.Equal(t, []string{"base"}, report.Damage[0].Names)
	u.ok("verify sound")

	u.ok("import in base") // as the error advises
	u.ok("verify")
	u.same(data, []byte(u.ok("export alias -")))
}

func TestListingGoesPastADamagedName(t *testing.T) {
	u := newUser(t)
	u.image("in", 4096)
	u.ok("import in bad")
	for record := range u.files("repo/names") {
		u.write("repo/names/"+record, []byte("{"))
	}
	u.ok("import in good")
	listed := decode[[]result](u, u.fails(1, "ls --json", "cannot list bad"))
	require.Len(t, listed, 1)
	require.Equal(t, "good", listed[0].Name)
	u.ok("rm bad")
	require.Equal(t, []string{"good"}, u.names(""))
}

func TestKilledPushResumes(t *testing.T) {
	u := newUser(t)
	data := u.image("in", 128<<20)
	u.ok("import in base")
	u.ok("init remote")
	u.signalWhen(u.command("push base remote"), os.Kill, func() bool { return len(u.files("remote/packs")) >= 2 })
	require.Empty(t, u.names("--repo remote"))

	const tables = 1 << 20 // generous room for what packs hold besides data
	arrived := u.bytes("remote/packs")
	require.Greater(t, arrived, int64(16<<20))
	require.InDelta(t, int64(len(data))-arrived, u.json("push base remote").MovedBytes, tables)
	require.InDelta(t, len(data), u.bytes("remote/packs"), tables)
	u.ok("--repo remote export base out")
	u.same(data, u.read("out"))
}

// TestKilledAtAnyPoint kills a command once each kind of object has appeared,
// and once a seeded number of bytes has.
func TestKilledAtAnyPoint(t *testing.T) {
	const imageBytes = 20 << 20
	random := rand.New(rand.NewPCG(1, 2))
	type point struct {
		dir   string
		bytes int64
	}
	for _, line := range []string{"--repo target import new base", "push base target"} {
		u := newUser(t)
		old, data := u.image("old", 1<<20), u.image("new", imageBytes)
		digest := u.json("import new base").Manifest
		outcomes := map[bool]int{}
		points := []point{{".tmp", 1}, {"packs", 1}, {"layers", 1}, {"manifests", 1}, {"names", 1}}
		for range 2 {
			points = append(points, point{"", random.Int64N(imageBytes)})
		}
		for _, p := range points {
			t.Log(line, p)
			require.NoError(t, os.RemoveAll(u.path("target")))
			u.ok("init target")
			u.ok("--repo target import old base")
			u.ok("--repo target tag base bystander")
			dir := "target/" + p.dir
			threshold := u.bytes(dir) + p.bytes
			u.signalWhen(u.command(line), os.Kill, func() bool { return u.bytes(dir) >= threshold })

			require.Contains(t, u.ok("--repo target verify"), "Checked 2 names")
			got := []byte(u.ok("--repo target export base -"))
			moved := bytes.Equal(got, data)
			require.True(t, moved || bytes.Equal(got, old), "the name is neither old nor new")
			outcomes[moved]++
			require.Equal(t, digest, u.json(line).Manifest)
			u.ok("--repo target verify")
		}
		require.Len(t, outcomes, 2, "kills fell both before and after the name moved")
	}
}
