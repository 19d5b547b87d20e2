package oss

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/repo/store/oss/osstest"
)

func TestPaging(t *testing.T) {
	server, proxy := osstest.New(t)
	s := open(t, proxy.Location("p"))
	var want []string
	require.NoError(t, os.Mkdir(filepath.Join(server.Dir, "p"), 0o755))
	for i := range 1300 {
		want = append(want, fmt.Sprintf("%04d", i))
		require.NoError(t, os.WriteFile(filepath.Join(server.Dir, "p", want[i]), nil, 0o644))
	}
	old := time.Date(2001, 2, 3, 4, 5, 6, 0, time.UTC)
	require.NoError(t, os.Chtimes(filepath.Join(server.Dir, "p", want[0]), old, old))

	for o, err := range s.List(t.Context(), "", "") {
		require.NoError(t, err)
		require.True(t, o.Modified.Equal(old), "the time is the store's: %s", o.Modified)
		break
	}
	require.EqualValues(t, 1, proxy.Stats().Total.Requests)
	require.Less(t, proxy.Stats().Total.BytesOut, int64(8<<10))

	for plan, requests := range map[osstest.Fault]int64{osstest.None: 4, osstest.ShortPage: 5, osstest.CutBody: 7} {
		proxy.ResetStats()
		proxy.SetPlan(osstest.First(3, osstest.List, plan))
		got, err := keys(t.Context(), s)
		require.NoError(t, err)
		require.Equal(t, want, got)
		require.Equal(t, requests, proxy.Stats().Total.Requests)
	}

	pages := 0
	proxy.SetPlan(func(osstest.Request) osstest.Fault {
		if pages++; pages > 1 {
			return osstest.Denied
		}
		return osstest.None
	})
	got, err := keys(t.Context(), s)
	require.ErrorContains(t, err, "AccessDenied")
	require.Equal(t, want[:firstPage], got)
}

func TestListStaysInsideThePrefix(t *testing.T) {
	server, _ := osstest.New(t)
	bucket := open(t, server.Location(""))
	for _, key := range []string{"p-old/a", "p/a", "p0", "q"} {
		require.NoError(t, bucket.Put(t.Context(), key, nil))
	}
	for _, foreign := range []string{"p/.hidden", "p/folder/"} {
		_, err := bucket.client.PutObject(t.Context(), bucket.putInput(foreign, nil))
		require.NoError(t, err)
	}
	got, err := keys(t.Context(), open(t, server.Location("p")))
	require.NoError(t, err)
	require.Equal(t, []string{"a"}, got)
}

const whole, truncated = "<IsTruncated>false</IsTruncated>", "<IsTruncated>true</IsTruncated>"

func entry(key string) string {
	return "<Contents><Key>" + key + "</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
}

func TestListingThatEndsEarly(t *testing.T) {
	pages := map[string]string{"p/a 1000": entry("p/b"), "p/b 1000": entry("p/c")}
	s := mock(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "<ListBucketResult>%s%s</ListBucketResult>", whole, pages[r.FormValue("start-after")+" "+r.FormValue("max-keys")])
	})
	var got []string
	for o, err := range s.List(t.Context(), "", "a") {
		require.NoError(t, err)
		got = append(got, o.Key)
	}
	require.Equal(t, []string{"b", "c"}, got)
}

func TestBadListings(t *testing.T) {
	for body, want := range map[string]string{
		"":                       "not an S3 listing",
		truncated + entry("p/a"): "no token",
		truncated + "<NextContinuationToken>same</NextContinuationToken>": "no token",
		whole + entry("p/b") + entry("p/a"):                               "byte order",
		whole + entry("q"):                                                "outside the prefix",
		whole + "<Contents><Key>p/a</Key></Contents>":                     "without its size or time",
	} {
		s := mock(t, func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, "<ListBucketResult>%s</ListBucketResult>", body)
		})
		got, err := keys(t.Context(), s)
		require.ErrorContains(t, err, want)
		require.Empty(t, got)
	}
}
