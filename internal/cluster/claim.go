package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrHeld means that a running sandbox's owner still has its lease.
var ErrHeld = errors.New("its node still has its lease")

// Claim reads a sandbox's claim as it is now. It is nil if there is none.
func (s *Store) Claim(ctx context.Context, id string) (*Claim, error) {
	claim, _, err := s.claim(ctx, id)
	return claim, err
}

// Writes is how often a sandbox's claim has been written, or 0 if it has none.
func (s *Store) Writes(ctx context.Context, id string) (int64, error) {
	resp, err := s.txn(ctx, nil, clientv3.OpGet(claimsDir+id))
	if err != nil || resp.Responses[0].GetResponseRange().Count == 0 {
		return 0, err
	}
	return resp.Responses[0].GetResponseRange().Kvs[0].Version, nil
}

func (s *Store) claim(ctx context.Context, id string) (claim *Claim, revision int64, err error) {
	resp, err := s.txn(ctx, nil, clientv3.OpGet(claimsDir+id))
	if err != nil {
		return nil, 0, err
	}
	for _, kv := range resp.Responses[0].GetResponseRange().Kvs {
		if err := json.Unmarshal(kv.Value, &claim); err != nil || claim.Version != version {
			return nil, 0, fmt.Errorf("the claim of sandbox %s is damaged, or of a later release", id)
		}
		revision = kv.ModRevision
	}
	return claim, revision, nil
}

// Claim is the store's.
func (m *Membership) Claim(ctx context.Context, id string) (*Claim, error) {
	if !m.well.Load() {
		return nil, ErrUnavailable
	}
	return m.store.Claim(ctx, id)
}

// Change replaces a sandbox's claim, which may be nil, by what decide makes of it, and
// removes it if that is nil. That takes effect only if the node has its lease, nobody
// else has written meanwhile, and the owner of a running sandbox that changes hands has none.
func (m *Membership) Change(ctx context.Context, id string, decide func(now *Claim) (*Claim, error)) error {
	if !m.well.Load() {
		return ErrUnavailable
	}
	key := claimsDir + id
	now, revision, err := m.store.claim(ctx, id)
	if err != nil {
		return err
	}
	next, err := decide(now)
	if err != nil {
		return err
	}
	write := clientv3.OpDelete(key)
	if next != nil {
		var lease clientv3.LeaseID
		if next.Version = version; next.Ended {
			if lease, err = m.store.grant(ctx, tombstoneTTL); err != nil {
				return err
			}
		}
		write = clientv3.OpPut(key, encode(next), clientv3.WithLease(lease))
	}
	when := []clientv3.Cmp{
		clientv3.Compare(clientv3.ModRevision(key), "=", revision),
		clientv3.Compare(clientv3.LeaseValue(nodesDir+m.ID), "=", m.lease.Load()),
	}
	if now != nil && now.Node != m.ID && now.Offer != nil && now.Offer.Running {
		when = append(when, absent(nodesDir+now.Node))
	}
	resp, err := m.store.txn(ctx, when, write, clientv3.OpGet(key), clientv3.OpGet(nodesDir+m.ID))
	if err != nil || resp.Succeeded {
		return err
	}
	claims, self := resp.Responses[0].GetResponseRange().Kvs, resp.Responses[1].GetResponseRange().Kvs
	switch {
	case len(self) == 0 || self[0].Lease != m.lease.Load():
		return fmt.Errorf("%w: the node has lost its lease", ErrUnavailable)
	case len(claims) > 0 && claims[0].ModRevision == revision:
		return ErrHeld
	}
	return m.Change(ctx, id, decide) // somebody else has made progress
}
