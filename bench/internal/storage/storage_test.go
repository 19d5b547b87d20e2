package storage

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	testFiles    = 40
	testFileSize = 32 << 10
)

// rootfs writes a tar of random files, the last two of them equal.
func rootfs(t *testing.T) string {
	var archive bytes.Buffer
	w, random, data := tar.NewWriter(&archive), rand.NewChaCha8([32]byte{}), make([]byte, testFileSize)
	for i := range testFiles + 1 {
		if i < testFiles {
			_, _ = random.Read(data)
		}
		require.NoError(t, w.WriteHeader(&tar.Header{Name: fmt.Sprint("f", i), Size: testFileSize, Mode: 0o644}))
		_, err := w.Write(data)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	path := filepath.Join(t.TempDir(), "rootfs.tar")
	require.NoError(t, os.WriteFile(path, archive.Bytes(), 0o644))
	return path
}

func TestWorkloads(t *testing.T) {
	archive, err := os.Open(rootfs(t))
	require.NoError(t, err)
	defer archive.Close()
	b := &bench{Options: Options{Tasks: 1}}
	b.base, err = readFiles(archive)
	require.NoError(t, err)

	unique, err := b.uniqueCompressed()
	require.NoError(t, err)
	require.EqualValues(t, (testFiles+3)*testFileSize, unique, "two packages and a project add a file each")
	require.Equal(t, slices.Concat(b.taskLayers(3)...), slices.Concat(b.recut(3)...))
	require.NotEqual(t, len(b.recut(3)[0]), len(b.recut(4)[0]))
}

func TestSmallRun(t *testing.T) {
	bin := os.Getenv("AENV_TEST_BIN")
	if bin == "" || os.Getenv("AENV_TEST_S3") == "" {
		t.Skip("AENV_TEST_BIN and AENV_TEST_S3 are not both set; `make test` sets them")
	}
	o := Options{
		Program: filepath.Join(bin, "aenv-repo"), Rootfs: rootfs(t), Dir: t.TempDir(), Progress: io.Discard,
		Parts: []string{"sharing", "requests", "gc"}, Tasks: 3, Snapshots: 300,
	}
	report, err := Run(t.Context(), o)
	require.NoError(t, err)
	require.Len(t, report.Rows, 7)
	for _, row := range report.Rows[:4] {
		require.InDelta(t, 1.1, row.Ratio, 0.1, row.Name)
	}
	require.Positive(t, report.Rows[4].Ours.P50)
	require.Equal(t, report.Rows[4].Baseline, report.Rows[4].Ours)
	require.Less(t, report.Rows[6].Ours.P50, 16.0*1024)

	o.Parts = []string{"sped"}
	_, err = Run(t.Context(), o)
	require.ErrorContains(t, err, `unknown part "sped"`)
}
