package server

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"

	"aenv/internal/wait"
	"aenv/repo"
)

// collectGarbage runs the collector about once an interval until ctx ends. The
// times are spread, so that nodes that share a repository seldom meet.
func collectGarbage(ctx context.Context, r *repo.Repo, c GCConfig, log *slog.Logger) {
	for c.Interval.Duration > 0 && wait.For(ctx, c.Interval.Duration/2+rand.N(c.Interval.Duration)) {
		report, err := r.GC(ctx, repo.GCOptions{Grace: c.Grace.Duration})
		switch {
		case err == nil:
			log.Info("collected garbage", "freedBytes", report.Freed(), "rewrittenPacks", report.Rewritten.Objects)
		case errors.Is(err, repo.ErrConflict):
			log.Info("skipped a garbage collection", "reason", err)
		case ctx.Err() == nil:
			log.Error("cannot collect garbage", "error", err)
		}
	}
}
