package blockd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"aenv/blockdev/internal/fusefs"
	"aenv/blockdev/internal/lsmt"
	"aenv/blockdev/overlaybd"
	"aenv/cache"
	"aenv/p2p"
	"aenv/repo"
	"aenv/repo/location"
	"aenv/repo/staging"
)

var errStopping = errors.New("the block server is stopping")

type server struct {
	repo   *repo.Repo
	cache  *cache.Cache
	peers  *p2p.Node // nil unless P2P is on
	reader *repo.Reader
	area   *staging.Area
	mount  *fusefs.Mount

	frontend  *frontend
	diskQuota int64

	recordDir    string
	readDeadline time.Duration
	busy         atomic.Uint64               // how often activity found a fetch in progress
	marks        atomic.Uint64               // of writes
	demands      *lru.Cache[string, *demand] // by the name of an image's highest layer

	ctx      context.Context // ends when the server is to stop
	stop     context.CancelFunc
	calls    sync.RWMutex // shared by the calls in progress
	closers  []func() error
	closed   chan struct{}
	closeErr error

	mu      sync.Mutex
	runs    map[string]*run
	sources map[sourceKey]*source
	idle    []*source // those without a run, the longest unused first
}

func openServer(ctx context.Context, cfg Config) (*server, error) {
	s := &server{readDeadline: cfg.ReadDeadline, diskQuota: cfg.DiskQuota, closed: make(chan struct{}), runs: map[string]*run{}, sources: map[sourceKey]*source{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.demands, _ = lru.New[string, *demand](maxDemands) // fails only over the size
	if err := s.openParts(ctx, cfg); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

func (s *server) openParts(ctx context.Context, cfg Config) (err error) {
	// The mount comes first, so that a dead one is cleared whatever else fails.
	// Its deadline leaves time for the attempt that follows the longest outage.
	deadline := cfg.ReadDeadline + cfg.ReadDeadline/10
	if s.mount, err = fusefs.New(filepath.Join(cfg.RunDir, mountName), deadline); err != nil {
		return err
	}
	s.closers = append(s.closers, s.mount.Close)
	s.recordDir = filepath.Join(cfg.RunDir, recordName)
	if err := clearRecordings(s.recordDir); err != nil {
		return err
	}
	if s.frontend, err = openFrontend(cfg, s.mount, deadline); err != nil {
		return err
	}
	s.closers = append(s.closers, s.frontend.close)
	if s.repo, err = location.Open(ctx, cfg.Repo); err != nil {
		return err
	}
	if err := s.openCache(cfg); err != nil {
		return err
	}
	remote := overlaybd.NewRemote(cfg.Registry, s.cache)
	s.closers = append(s.closers, remote.Close)
	s.reader = s.repo.NewReader(s.cache).WithRemote(remote.Open)
	return s.openStaging(cfg)
}

func (s *server) openStaging(cfg Config) error {
	if err := os.MkdirAll(cfg.StagingDir, 0o700); err != nil {
		return err
	}
	lock, err := tryLock(filepath.Join(cfg.StagingDir, lockName))
	if err != nil {
		return fmt.Errorf("is another block server using this staging directory? %w", err)
	}
	s.closers = append(s.closers, lock.Close)
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	s.area, err = staging.Open(staging.Config{
		Dir:    cfg.StagingDir,
		Bytes:  cfg.StagingBytes,
		Boot:   strings.TrimSpace(string(boot)),
		Load:   func(path string) (staging.File, error) { return lsmt.Open(path) },
		Stored: s.stored,
		Reads:  s.activity,
		Cached: onNode{s},
		Unused: s.unused,
	}, s.repo)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, s.area.Close)
	return nil
}

// activity grows while guests read, and while data is being fetched for them.
func (s *server) activity() uint64 {
	if s.cache.Stats().Fetching > 0 {
		s.busy.Add(1)
	}
	return s.frontend.reads() + s.busy.Load()
}

// shutdown returns once the server has closed.
func (s *server) shutdown(ifIdle bool) error {
	s.mu.Lock()
	if n := len(s.runs); ifIdle && n > 0 {
		s.mu.Unlock()
		return fmt.Errorf("%w: %d runs are open", repo.ErrConflict, n)
	}
	s.stop()
	s.mu.Unlock()
	<-s.closed
	return s.closeErr
}

func (s *server) close() error {
	defer close(s.closed)
	s.stop()
	s.calls.Lock()
	defer s.calls.Unlock()
	for _, name := range s.runNames() {
		s.closeErr = errors.Join(s.closeErr, s.closeRun(name))
	}
	s.evict(func(*source) bool { return true })
	for _, closer := range slices.Backward(s.closers) {
		s.closeErr = errors.Join(s.closeErr, closer())
	}
	return s.closeErr
}

func (s *server) runNames() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.runs))
}

func (s *server) drop(capture string) error {
	err := s.area.Drop(capture)
	s.evict(func(src *source) bool { return src.lineage.Dropped() })
	return err
}

func (s *server) status() (Status, error) {
	bytes, err := s.area.Bytes()
	stats := s.cache.Stats()
	status := Status{
		PID: os.Getpid(), Runs: s.runNames(), Begun: s.area.Begun(), Captures: s.area.Captures(), StagingBytes: bytes,
		Disks: s.frontend.name(), Reads: s.frontend.reads(),
		Cache: CacheStatus{
			MemoryHits: stats.MemoryHits, DiskHits: stats.DiskHits, Misses: stats.Misses, Prefetched: stats.Prefetched, FromPeers: stats.FromPeers,
			Damaged: stats.Damaged, FailedFills: stats.FailedFills, Evicted: stats.Evicted,
			MemoryBytes: stats.MemoryBytes, DiskBytes: stats.DiskBytes,
		},
	}
	if s.peers != nil {
		status.Peering = Peering{Key: s.peers.Key(), Packs: s.peers.Packs()}
	}
	if stats.DiskError != nil {
		status.Cache.DiskError = stats.DiskError.Error()
	}
	return status, err
}
