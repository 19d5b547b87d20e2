package observe

import (
	"context"
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"aenv/server/api"
)

// Metrics serves an overview to Prometheus, with the usual metrics of a Go process.
func Metrics(overview func(context.Context) api.Overview) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(overview), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}

type collector func(context.Context) api.Overview

// Describe describes nothing, since some metrics are absent at times.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	send := func(kind prometheus.ValueType, name, help string, value int64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("aenv_"+name, help, nil, labels), kind, float64(value))
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	o := c(context.Background())
	n := o.Sandboxes
	for state, count := range map[string]int{"starting": n.Starting, "running": n.Running, "idle": n.Idle, "paused": n.Paused} {
		send(gauge, "sandboxes", "Sandboxes, by state.", int64(count), prometheus.Labels{"state": state})
	}
	for _, e := range o.Endings {
		labels := prometheus.Labels{"reason": e.Reason, "infrastructure": strconv.FormatBool(e.Infrastructure)}
		send(counter, "endings_total", "Sandboxes that have ended.", int64(e.Count), labels)
	}
	for _, l := range o.Latencies {
		labels, buckets, total := prometheus.Labels{"operation": l.Operation}, map[float64]uint64{}, uint64(0)
		for _, b := range l.Buckets {
			total += b.Count
			buckets[b.UpToSeconds] = total
		}
		out <- prometheus.MustNewConstHistogram(prometheus.NewDesc("aenv_operation_seconds", "Operations that succeeded.", nil, labels), l.Count, l.Seconds, buckets)
		send(counter, "operation_failures_total", "Operations that the node failed or refused.", int64(l.Failures), labels)
	}
	if s := o.Storage; s != nil {
		for from, count := range map[string]int64{"memory": s.MemoryHits, "disk": s.DiskHits, "repository": s.Misses} {
			send(counter, "cache_reads_total", "Chunks read, by where they came from.", count, prometheus.Labels{"from": from})
		}
		send(counter, "cache_prefetched_total", "Chunks fetched ahead of need.", s.Prefetched, nil)
		send(counter, "cache_from_peers_total", "Chunks that came from other nodes.", s.FromPeers, nil)
		send(gauge, "cache_bytes", "What the cache holds on disk.", s.CacheBytes, nil)
		send(gauge, "staging_bytes", "What staging holds.", s.StagingBytes, nil)
	}
	if r := o.Repository; r != nil {
		send(gauge, "repository_names", "Names in the repository.", int64(r.Names), nil)
		send(gauge, "repository_data_bytes", "The data of all names, each on its own.", r.DataBytes, nil)
		send(gauge, "repository_stored_bytes", "What the store holds.", r.StoredBytes, nil)
		send(gauge, "repository_unneeded_bytes", "What the store holds and no name needs.", r.UnneededBytes, nil)
		send(gauge, "repository_measured_timestamp_seconds", "When the repository was measured.", r.MeasuredAt.Unix(), nil)
	}
}
