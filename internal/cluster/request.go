package cluster

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// dailyLease is shared by an hour's keys, and lasts a day beyond that.
type dailyLease struct {
	mu      sync.Mutex
	id      clientv3.LeaseID
	granted time.Time
}

func requestKey(idempotencyKey string) string {
	return fmt.Sprintf("%s%.16x", requestsDir, sha256.Sum256([]byte(idempotencyKey)))
}

// Bind returns the node that an idempotency key has gone to, which if it is new is the given one.
func (s *Store) Bind(ctx context.Context, idempotencyKey, node string) (string, error) {
	l := &s.requests
	l.mu.Lock()
	lease, fresh := l.id, time.Since(l.granted) < time.Hour
	l.mu.Unlock()
	if !fresh {
		var err error
		if lease, err = s.grant(ctx, 25*time.Hour); err != nil {
			return "", err
		}
		l.mu.Lock()
		l.id, l.granted = lease, time.Now()
		l.mu.Unlock()
	}
	return s.create(ctx, requestKey(idempotencyKey), node, clientv3.WithLease(lease))
}

// Unbind frees a key whose request the node has refused.
func (s *Store) Unbind(ctx context.Context, idempotencyKey, node string) error {
	key := requestKey(idempotencyKey)
	_, err := s.txn(ctx, []clientv3.Cmp{clientv3.Compare(clientv3.Value(key), "=", node)}, clientv3.OpDelete(key))
	return err
}
