package observe

import (
	"cmp"
	"maps"
	"slices"

	"aenv/server/api"
)

// Sum adds up the overviews of nodes that share a repository.
func Sum(nodes []api.Overview) api.Overview {
	var sum api.Overview
	latencies, endings := map[string]*api.Latency{}, map[api.EndingCount]uint64{}
	for _, o := range nodes {
		n := &sum.Sandboxes
		n.Starting, n.Running, n.Idle, n.Paused = n.Starting+o.Sandboxes.Starting, n.Running+o.Sandboxes.Running, n.Idle+o.Sandboxes.Idle, n.Paused+o.Sandboxes.Paused
		sum.Repository = cmp.Or(sum.Repository, o.Repository)
		for _, e := range o.Endings {
			endings[api.EndingCount{Reason: e.Reason, Infrastructure: e.Infrastructure}] += e.Count
		}
		for _, l := range o.Latencies {
			total := latencyOf(latencies, l.Operation)
			total.Count, total.Seconds, total.Failures = total.Count+l.Count, total.Seconds+l.Seconds, total.Failures+l.Failures
			for i := range min(len(l.Buckets), len(total.Buckets)) {
				total.Buckets[i].Count += l.Buckets[i].Count
			}
		}
		if more := o.Storage; more != nil {
			s := cmp.Or(sum.Storage, new(api.StorageFacts))
			s.MemoryHits, s.DiskHits, s.Misses, s.Prefetched = s.MemoryHits+more.MemoryHits, s.DiskHits+more.DiskHits, s.Misses+more.Misses, s.Prefetched+more.Prefetched
			s.FromPeers, s.CacheBytes, s.StagingBytes = s.FromPeers+more.FromPeers, s.CacheBytes+more.CacheBytes, s.StagingBytes+more.StagingBytes
			s.HitRate, sum.Storage = hitRate(s), s
		}
	}
	sum.Latencies, sum.Endings = list(latencies, endings)
	return sum
}

func hitRate(s *api.StorageFacts) float64 {
	return 1 - float64(s.Misses)/float64(max(1, s.MemoryHits+s.DiskHits+s.Misses))
}

func latencyOf(all map[string]*api.Latency, operation string) *api.Latency {
	if all[operation] == nil {
		all[operation] = &api.Latency{Operation: operation}
		for _, bound := range bounds {
			all[operation].Buckets = append(all[operation].Buckets, api.Bucket{UpToSeconds: bound})
		}
	}
	return all[operation]
}

// list returns sorted copies.
func list(byOperation map[string]*api.Latency, byWay map[api.EndingCount]uint64) ([]api.Latency, []api.EndingCount) {
	latencies, endings := []api.Latency{}, []api.EndingCount{}
	for _, name := range slices.Sorted(maps.Keys(byOperation)) {
		l := *byOperation[name]
		l.Buckets = slices.Clone(l.Buckets)
		latencies = append(latencies, l)
	}
	for way, count := range byWay {
		way.Count = count
		endings = append(endings, way)
	}
	slices.SortFunc(endings, func(a, b api.EndingCount) int {
		return cmp.Or(cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Count, b.Count))
	})
	return latencies, endings
}
