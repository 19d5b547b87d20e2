package stack

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"syscall"

	"aenv/blockdev/internal/lsmt"
	"aenv/internal/wait"
	"aenv/repo/staging"
)

// Quota bounds what the disks of one lineage hold in staging: their uppers and the
// staged files below them. Concurrent writes can exceed it by their own size.
type Quota struct {
	limit   int64
	lineage *staging.Lineage
	disks   []*Stack
	refused atomic.Bool
}

// NewQuota bounds disks that have not been written yet. A limit of zero stands for
// their size, which the uppers alone never exceed.
func NewQuota(limit int64, lineage *staging.Lineage, disks []*Stack) *Quota {
	q := &Quota{limit: limit, lineage: lineage, disks: disks}
	if limit == 0 {
		for _, s := range disks {
			q.limit += (s.size + lsmt.Block - 1) / lsmt.Block * lsmt.Block
		}
	}
	return q
}

func (q *Quota) used() (uppers, staged int64) {
	for _, disk := range q.disks {
		t := disk.top.Load()
		uppers, staged = uppers+t.upper.Bytes(), staged+t.layer.StagedBytes()
	}
	return uppers, staged
}

// Use returns what the disks hold, the limit, and whether a write has ever found no room.
func (q *Quota) Use() (bytes, limit int64, refused bool) {
	uppers, staged := q.used()
	return uppers + staged, q.limit, q.refused.Load()
}

// HasRoom reports whether the uppers are below the limit.
func (q *Quota) HasRoom() bool {
	uppers, _ := q.used()
	return uppers < q.limit
}

// Admit returns once there is room for a write to one of the disks. It makes room
// by uploading the staged files, and waits out a failing store until ctx ends. If
// the uppers alone leave none, it gives an EDQUOT. Rewriting needs no room.
func (q *Quota) Admit(ctx context.Context, s *Stack, off, length int64) error {
	for warned := false; ; {
		uppers, staged := q.used()
		// In this order, a block that is written meanwhile is not counted twice.
		growth := s.top.Load().upper.Growth(off, length)
		switch {
		case growth == 0 || uppers+growth+staged <= q.limit:
			return nil
		case staged == 0:
			q.refused.Store(true)
			return fmt.Errorf("%w: the limit is %d bytes", syscall.EDQUOT, q.limit)
		case ctx.Err() != nil:
			return ctx.Err()
		}
		if err := q.lineage.UploadDisks(ctx); err != nil {
			if !warned && ctx.Err() == nil {
				slog.Warn("a write waits for the store", "volume", s.name, "offset", off, "error", err)
				warned = true
			}
			if !wait.For(ctx, slowestRetry) {
				return fmt.Errorf("%w: earlier captures fill the disk quota: %w", context.Cause(ctx), err)
			}
		}
	}
}
