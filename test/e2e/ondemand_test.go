package e2e

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo"
	"aenv/repo/location"
	"aenv/repo/store/oss/osstest"
)

// TestOnDemand starts a sandbox on a node that has nothing but a bucket, and then
// takes the bucket away. AENV_TEST_OUTAGE=9m50s makes the outages that long.
func TestOnDemand(t *testing.T) {
	needGuests(t)
	outage, err := time.ParseDuration(cmp.Or(os.Getenv("AENV_TEST_OUTAGE"), "1s"))
	require.NoError(t, err)
	s3, proxy := osstest.New(t)

	// Each outage needs a file that the cold node has not read.
	warm := sharedNode(t)
	source := warm.create(t, "base")
	source.startCounter()
	sums := strings.Split(source.run(`for i in 0 1; do head -c 24M /dev/urandom >/var/tmp/$i; tail -c 1M /var/tmp/$i | md5sum; done
		sync; sudo sh -c 'echo 1 >/proc/sys/vm/drop_caches'`), "\n")
	source.snapshot("on-demand")
	_, err = location.Init(t.Context(), s3.Location("repo"))
	require.NoError(t, err)
	warm.aenvRepo(t, "push", "on-demand", s3.Location("repo"))
	r, err := location.Open(t.Context(), s3.Location("repo"))
	require.NoError(t, err)
	ref, err := r.Resolve(t.Context(), "on-demand")
	require.NoError(t, err)
	m, err := r.Manifest(t.Context(), ref.Manifest)
	require.NoError(t, err)
	_, inherited := m.Volume(repo.WorkingSetVolume)
	require.True(t, inherited, "the template's working set")

	cold := newNode(t, "", "AENV_REPO="+proxy.Location("repo"))
	b := cold.create(t, "on-demand")
	require.Equal(t, "1", b.run(count))
	fetched, stored := proxy.Stats().Total.BytesOut, treeBytes(filepath.Join(s3.Dir, "repo"))
	t.Logf("%d requests fetched %d of %d bytes", proxy.Stats().Total.Requests, fetched, stored)
	require.Less(t, fetched, stored/3)

	for i, kind := range []osstest.Outage{osstest.Refuse, osstest.Hang} {
		proxy.SetOutage(kind)
		proxy.ResetStats()
		ended := make(chan string, 1)
		go func() {
			ctx, cancel := context.WithTimeout(t.Context(), outage+patience)
			defer cancel()
			result, err := cold.Run(ctx, b.Sandbox, fmt.Sprintf("tail -c 1M /var/tmp/%d | md5sum", i))
			ended <- fmt.Sprint(strings.TrimSpace(result.Stdout+result.Stderr), err)
		}()
		await(t, "a read of the store", func() bool { return proxy.Stats().Kinds[osstest.Get].Requests > 0 })
		time.Sleep(outage)
		if len(ended) > 0 {
			require.Fail(t, "the command did not wait for the store", <-ended)
		}
		proxy.SetOutage(osstest.Up)
		require.Equal(t, fmt.Sprint(sums[i], nil), <-ended)
		require.Equal(t, fmt.Sprint(i+2), b.run(count))
	}
	require.Equal(t, "0", b.run(`sudo dmesg | grep -ciE 'I/O error|EXT4-fs error' || :`))
}
