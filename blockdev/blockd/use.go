package blockd

import "context"

// DiskUse is what the disks of a run hold in staging, with the uncommitted captures below them.
type DiskUse struct {
	Bytes, Quota int64
	// Exceeded says that a write has found no room within the quota.
	Exceeded bool
}

// DiskUse measures an open run.
func (c *Client) DiskUse(ctx context.Context, run string) (DiskUse, error) {
	return call[DiskUse](ctx, c, "disk-use", request{Run: run})
}

func (s *server) diskUse(name string) (use DiskUse, _ error) {
	r := s.findRun(name)
	if r == nil {
		return use, errNoRun(name)
	}
	if quota := r.quota.Load(); quota != nil { // not under r.mu, which a Begin holds while it waits for the store
		use.Bytes, use.Quota, use.Exceeded = quota.Use()
	}
	return use, nil
}

// StagedBytes returns the room that a capture takes, with the uncommitted ones below it.
func (c *Client) StagedBytes(ctx context.Context, capture string) (int64, error) {
	return call[int64](ctx, c, "staged-bytes", request{Capture: capture})
}

// TakeStored follows a Commit. It returns what that has added to the repository, and what
// earlier uploads of the capture's ancestors have. Each byte is returned once.
func (c *Client) TakeStored(ctx context.Context, capture string) (int64, error) {
	return call[int64](ctx, c, "take-stored", request{Capture: capture})
}
