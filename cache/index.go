package cache

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"

	"aenv/repo"
)

const (
	// indexBatch is the most records in a transaction. It suits the smallest memtable.
	indexBatch = 512
	// closeWait is how long Badger may take to close. It retries a failed flush forever.
	closeWait = 30 * time.Second
)

// index maps digests to locations. One goroutine writes, with versions of its
// own, so a look-up never waits for a commit.
type index struct {
	db      *badger.DB
	path    string
	version uint64
	// failed ends all writing: after some errors, Badger's next write exits the process.
	failed atomic.Bool
}

func openIndex(path string, memtable int64) (*index, error) {
	opt := badger.DefaultOptions(path)
	opt.Logger, opt.MetricsEnabled = nil, false
	opt.DetectConflicts, opt.BypassLockGuard = false, true
	opt.MemTableSize, opt.NumMemtables = memtable, 1
	opt.BaseTableSize, opt.BaseLevelSize = memtable, 4*memtable
	opt.NumCompactors, opt.NumLevelZeroTables, opt.NumLevelZeroTablesStall = 2, 2, 4
	opt.ValueThreshold, opt.ValueLogFileSize = 1<<10, 1<<20 // the value log stays empty
	opt.Compression, opt.BlockCacheSize = options.None, 0   // digests do not compress
	opt.BlockSize, opt.ChecksumVerificationMode = 1<<10, options.OnBlockRead
	db, err := badger.OpenManaged(opt)
	if err != nil {
		return nil, fmt.Errorf("open the index: %w", err)
	}
	return &index{db: db, path: path, version: db.MaxVersion()}, nil
}

// get treats every failure as absence, even a fault in one of Badger's mappings.
func (x *index) get(d repo.Digest) (l location, ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			x.failed.Store(true)
			ok = false
		}
	}()
	txn := x.db.NewTransactionAt(math.MaxUint64, false)
	defer txn.Discard()
	item, err := txn.Get(d[:])
	if err == nil {
		err = item.Value(l.decode)
	}
	if err != nil && !errors.Is(err, badger.ErrKeyNotFound) {
		x.failed.Store(true)
	}
	return l, err == nil
}

func (x *index) put(records []record) error {
	return x.update(records, func(txn *badger.Txn, r *record) error { return txn.Set(r.digest[:], r.encode()) })
}

func (x *index) delete(records []record) error {
	return x.update(records, func(txn *badger.Txn, r *record) error { return txn.Delete(r.digest[:]) })
}

func (x *index) update(records []record, change func(*badger.Txn, *record) error) error {
	for batch := range slices.Chunk(records, indexBatch) {
		if x.failed.Load() {
			return errLost
		}
		if err := x.commit(batch, change); err != nil {
			x.failed.Store(true)
			return fmt.Errorf("write the index: %w", err)
		}
	}
	return nil
}

func (x *index) commit(records []record, change func(*badger.Txn, *record) error) error {
	txn := x.db.NewTransactionAt(x.version, true)
	defer txn.Discard()
	for i := range records {
		if err := change(txn, &records[i]); err != nil {
			return err
		}
	}
	x.version++
	defer x.db.SetDiscardTs(x.version)
	return txn.CommitAt(x.version, nil)
}

// tableBytes returns the size of the files that grow with the index.
func (x *index) tableBytes() (size int64) {
	entries, _ := os.ReadDir(x.path) // a lost index takes no room
	for _, e := range entries {
		if filepath.Ext(e.Name()) != ".sst" && e.Name() != badger.ManifestFilename {
			continue
		}
		if info, err := e.Info(); err == nil {
			size += info.Size()
		}
	}
	return size
}

// close gives Badger a directory for its last flush, however often that is deleted.
func (x *index) close() error {
	done := make(chan error, 1)
	_ = os.MkdirAll(x.path, 0o700)
	go func() { done <- x.db.Close() }()
	for deadline := time.After(closeWait); ; {
		select {
		case err := <-done:
			return err
		case <-deadline:
			return errors.New("the index did not close")
		case <-time.After(100 * time.Millisecond):
			_ = os.MkdirAll(x.path, 0o700)
		}
	}
}

func (l location) encode() []byte {
	b := binary.AppendUvarint(make([]byte, 0, 24), l.segment)
	for _, field := range []uint32{l.slot, l.offset, l.stored, l.size} {
		b = binary.AppendUvarint(b, uint64(field))
	}
	return b
}

func (l *location) decode(b []byte) error {
	var fields [5]uint64
	for i := range fields {
		var n int
		if fields[i], n = binary.Uvarint(b); n <= 0 {
			return repo.ErrCorrupt
		}
		b = b[n:]
	}
	if fields[3] > repo.MaxChunk || fields[4] > repo.MaxChunk {
		return repo.ErrCorrupt
	}
	*l = location{fields[0], uint32(fields[1]), uint32(fields[2]), uint32(fields[3]), uint32(fields[4])}
	return nil
}
