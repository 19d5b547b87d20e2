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
		sum.Sandboxes = plus(sum.Sandboxes, o.Sandboxes)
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

func plus(a, b api.SandboxCounts) api.SandboxCounts {
	return api.SandboxCounts{Starting: a.Starting + b.Starting, Running: a.Running + b.Running, Idle: a.Idle + b.Idle, Paused: a.Paused + b.Paused}
}

// SumUsage returns one report, with one group for each value.
func SumUsage(reports ...api.UsageReport) api.UsageReport {
	sum, groups := api.UsageReport{Groups: []api.UsageGroup{}}, map[string]api.UsageGroup{}
	for _, report := range reports {
		if report.DroppedBefore.After(sum.DroppedBefore) {
			sum.DroppedBefore = report.DroppedBefore
		}
		for _, g := range report.Groups {
			so := groups[g.Value]
			g.Sandboxes, g.Ended, g.Infrastructure, g.Usage = g.Sandboxes+so.Sandboxes, g.Ended+so.Ended, g.Infrastructure+so.Infrastructure, g.Plus(so.Usage)
			groups[g.Value] = g
		}
	}
	for _, value := range slices.Sorted(maps.Keys(groups)) {
		sum.Groups = append(sum.Groups, groups[value])
	}
	return sum
}

// SumHistories adds up the moments of one time.
func SumHistories(histories ...[]api.Moment) []api.Moment {
	sum, moments := []api.Moment{}, map[int64]api.Moment{}
	for _, m := range slices.Concat(histories...) {
		so := moments[m.Time.Unix()]
		m.Sandboxes, m.BusyCPUs = plus(m.Sandboxes, so.Sandboxes), m.BusyCPUs+so.BusyCPUs
		m.MemoryUsedBytes, m.StagingBytes = m.MemoryUsedBytes+so.MemoryUsedBytes, m.StagingBytes+so.StagingBytes
		moments[m.Time.Unix()] = m
	}
	for _, at := range slices.Sorted(maps.Keys(moments)) {
		sum = append(sum, moments[at])
	}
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
