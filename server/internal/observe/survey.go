package observe

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"aenv/internal/wait"
	"aenv/repo"
	"aenv/server/api"
)

// A survey reads every index, so the next waits at least minRest, and restFactor times as long as it took.
const (
	minRest    = time.Minute
	restFactor = 50
)

// Survey measures the repository in the background, and only while somebody asks.
type Survey struct {
	asked  chan struct{}
	latest atomic.Pointer[api.RepositoryFacts]
}

// NewSurvey returns one that measures once Run runs.
func NewSurvey() *Survey { return &Survey{asked: make(chan struct{}, 1)} }

func (s *Survey) ask() {
	select {
	case s.asked <- struct{}{}:
	default:
	}
}

// Run ends with ctx.
func (s *Survey) Run(ctx context.Context, r *repo.Repo, log *slog.Logger) {
	for ctx.Err() == nil {
		select {
		case <-s.asked:
		case <-ctx.Done():
			return
		}
		began := time.Now()
		if usage, err := r.Usage(ctx, nil); err == nil {
			f := api.RepositoryFacts{
				MeasuredAt: began.UTC(), Names: len(usage.Names), DataBytes: usage.Total.DataBytes, StoredBytes: usage.StoreBytes, UnneededBytes: usage.UnneededBytes,
			}
			s.latest.Store(&f)
			log.Info("measured the repository", "names", f.Names, "dataBytes", f.DataBytes, "storedBytes", f.StoredBytes, "unneededBytes", f.UnneededBytes)
		} else if ctx.Err() == nil {
			log.Warn("cannot measure the repository", "error", err)
		}
		wait.For(ctx, max(minRest, restFactor*time.Since(began)))
	}
}
