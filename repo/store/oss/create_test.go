package oss

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/oss/osstest"
)

// requireNothingStored also sees the keys that List hides.
func requireNothingStored(t *testing.T, s *Store) {
	t.Helper()
	out, err := s.client.ListObjectsV2(t.Context(), &s3.ListObjectsV2Input{Bucket: &s.bucket, Prefix: &s.prefix})
	require.NoError(t, err)
	require.Empty(t, out.Contents)
}

func TestProbe(t *testing.T) {
	_, proxy := osstest.New(t)
	const alone = "&single_writer=true"
	for _, c := range []struct {
		conditions               osstest.Conditions
		parameters, how, refusal string
	}{
		{osstest.Honoured, "", "If-None-Match", ""},
		{osstest.Honoured, alone, "If-None-Match", ""},
		{osstest.Alibaba, "", "x-oss-forbid-overwrite", ""},
		{osstest.Ignored, "", "", "it ignores If-None-Match and ignores x-oss-forbid-overwrite"},
		{osstest.Refused, "", "", "it refuses If-None-Match and ignores x-oss-forbid-overwrite"},
		{osstest.Ignored, alone, "only one process", ""},
		{osstest.Refused, alone, "only one process", ""},
	} {
		proxy.SetConditions(c.conditions)
		proxy.SetPlan(osstest.First(2, osstest.Create, osstest.LostReply))
		location := proxy.Location(rand.Text()) + c.parameters
		s := open(t, location)
		how, err := s.Probe(t.Context())
		requireNothingStored(t, s)
		if c.refusal != "" {
			require.ErrorContains(t, err, c.refusal)
			require.ErrorContains(t, s.Create(t.Context(), "key", nil), "single_writer=true")
			requireNothingStored(t, s)
			continue
		}
		require.NoError(t, err)
		require.Contains(t, how, c.how)
		requireOneWinner(t, s, open(t, location))
	}
}

func requireOneWinner(t *testing.T, stores ...*Store) {
	t.Helper()
	winners := make(chan string, 8)
	var g errgroup.Group
	for i := range cap(winners) {
		g.Go(func() error {
			err := stores[i%len(stores)].Create(t.Context(), "key", fmt.Append(nil, i))
			if err == nil {
				winners <- fmt.Sprint(i)
			} else if errors.Is(err, store.ErrExists) {
				return nil
			}
			return err
		})
	}
	require.NoError(t, g.Wait())
	require.Len(t, winners, 1)
	require.Equal(t, <-winners, get(t, stores[0], "key"))
}

func TestProbeRunsOnceAndOnlyForWriters(t *testing.T) {
	server, proxy := osstest.New(t)
	_, err := repo.Init(t.Context(), open(t, server.Location("p")))
	require.NoError(t, err)
	s := open(t, proxy.Location("p"))
	r, err := repo.Open(t.Context(), s)
	require.NoError(t, err)
	_, err = r.Resolve(t.Context(), "absent")
	require.ErrorIs(t, err, repo.ErrNotFound)
	require.EqualValues(t, 2, proxy.Stats().Total.Requests, "the marker and the name")

	proxy.ResetStats()
	requireOneWinner(t, s)
	how, err := r.Probe(t.Context())
	require.NoError(t, err)
	require.Equal(t, "If-None-Match", how)
	require.EqualValues(t, 2+8, proxy.Stats().Kinds[osstest.Create].Requests)
	require.EqualValues(t, 1, proxy.Stats().Kinds[osstest.Delete].Requests)
}

func TestFailedProbeDecidesNothing(t *testing.T) {
	_, proxy := osstest.New(t)
	s := open(t, proxy.Location("p")+"&single_writer=true&attempts=2")
	for fault, want := range map[osstest.Fault]string{osstest.Denied: "permission denied", osstest.SlowDown: "SlowDown"} {
		proxy.SetPlan(osstest.First(2, osstest.Create, fault))
		_, err := s.Probe(t.Context())
		require.ErrorContains(t, err, want)
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	creates := 0
	proxy.SetPlan(func(r osstest.Request) osstest.Fault {
		if r.Kind != osstest.Create {
			return osstest.None
		}
		if creates++; creates == 2 {
			cancel()
			return osstest.SlowDown
		}
		return osstest.None
	})
	_, err := s.Probe(ctx)
	require.ErrorIs(t, err, context.Canceled)
	requireNothingStored(t, s)

	how, err := s.Probe(t.Context())
	require.NoError(t, err)
	require.Equal(t, "If-None-Match", how)
}

func TestRetriedCreateKnowsItsOwnWrite(t *testing.T) {
	_, proxy := osstest.New(t)
	for _, conditions := range []osstest.Conditions{osstest.Honoured, osstest.Alibaba} {
		proxy.SetConditions(conditions)
		s := open(t, proxy.Location(rand.Text()))
		_, err := s.Probe(t.Context())
		require.NoError(t, err)
		for _, fault := range []osstest.Fault{osstest.LostReply, osstest.Conflict, osstest.Reset} {
			proxy.ResetStats()
			for _, want := range []error{nil, store.ErrExists} {
				proxy.SetPlan(osstest.First(1, osstest.Create, fault))
				require.ErrorIs(t, s.Create(t.Context(), fmt.Sprint(fault), []byte("the same bytes")), want)
			}
			require.Equal(t, 2, proxy.Stats().Faults[fault])
		}
	}
}

// Every SetName must get a generation of its own, and none may take two.
func TestRacingWritersOfOneName(t *testing.T) {
	const writers, rounds = 4, 5
	server, proxy := osstest.New(t)
	r, err := repo.Init(t.Context(), open(t, server.Location("p")))
	require.NoError(t, err)
	manifest := commit(t, r)
	random, creates := osstest.Random(2, 0.1), 0
	proxy.SetPlan(func(r osstest.Request) osstest.Fault {
		if r.Kind == osstest.Create && strings.Contains(r.Key, "names/") {
			if creates++; creates%3 == 1 {
				return osstest.LostReply
			}
		}
		return random(r)
	})
	var won [writers*rounds + 1]atomic.Pointer[repo.Ref]
	var g errgroup.Group
	for writer := range writers {
		own, err := repo.Open(t.Context(), open(t, proxy.Location("p")))
		require.NoError(t, err)
		g.Go(func() error {
			for round := range rounds {
				ref, err := own.SetName(t.Context(), repo.Ref{Name: "base", Manifest: manifest, Labels: map[string]string{"by": fmt.Sprint(writer, round)}})
				if err != nil {
					return err
				}
				if ref.Generation >= uint64(len(won)) || won[ref.Generation].Swap(&ref) != nil {
					return fmt.Errorf("generation %d is one too many, or was won twice", ref.Generation)
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
	last, err := r.Resolve(t.Context(), "base")
	require.NoError(t, err)
	require.Equal(t, *won[writers*rounds].Load(), last)
	require.GreaterOrEqual(t, proxy.Stats().Faults[osstest.LostReply], writers*rounds/3)
}

func commit(t *testing.T, r *repo.Repo) repo.Digest {
	w := r.NewWriter(t.Context(), repo.WriterOptions{})
	defer w.Close()
	d, err := w.Commit(&repo.Manifest{Volumes: []repo.Volume{{Name: repo.RootVolume, Size: 1 << 20}}})
	require.NoError(t, err)
	return d
}
