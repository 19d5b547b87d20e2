package rest

import (
	"math"
	"net/http"
	"strings"
	"sync"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

func (s *Service) metrics(r *http.Request) (reply, error) {
	var c checker
	query := r.URL.Query()
	start, end := c.param(query, "start", 0), c.param(query, "end", math.MaxInt64)
	if c.err != nil {
		return reply{}, c.err
	}
	samples, err := s.Sandboxes.Samples(r.Context(), pathID(r))
	metrics := []api.Metric{}
	for _, sample := range samples {
		if at := sample.Time.Unix(); start <= at && at <= end {
			metrics = append(metrics, metricOf(sample))
		}
	}
	return reply{status: http.StatusOK, body: metrics}, err
}

// latestMetrics leaves out the sandboxes that are gone or have no sample.
func (s *Service) latestMetrics(r *http.Request) (reply, error) {
	ids := strings.FieldsFunc(strings.Join(r.URL.Query()["sandbox_ids"], ","), func(c rune) bool { return c == ',' })
	if len(ids) == 0 || len(ids) > maxPage {
		return reply{}, invalid("sandbox_ids must list 1 to %d sandboxes, not %d", maxPage, len(ids))
	}
	found := make([][]sandbox.Sample, len(ids))
	var asking sync.WaitGroup
	for i, id := range ids {
		asking.Go(func() { found[i], _ = s.Sandboxes.Samples(r.Context(), id) })
	}
	asking.Wait()
	latest := map[string]api.Metric{}
	for i, samples := range found {
		if len(samples) > 0 {
			latest[ids[i]] = metricOf(samples[len(samples)-1])
		}
	}
	return reply{status: http.StatusOK, body: api.SandboxMetrics{Sandboxes: latest}}, nil
}

func metricOf(s sandbox.Sample) api.Metric {
	return api.Metric{
		Timestamp: s.Time, TimestampUnix: s.Time.Unix(), CPUCount: int(s.CPUs), CPUUsedPct: math.Round(s.CPUUsed*10_000) / 100,
		MemUsed: s.MemUsed, MemTotal: s.MemTotal, MemCache: s.MemCache, DiskUsed: s.DiskUsed, DiskTotal: s.DiskTotal,
	}
}
