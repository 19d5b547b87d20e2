// Package ublk serves volumes as block devices, through Linux's ublk driver.
//
// The serving process never opens one of its devices; see Hold.
package ublk

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sys/unix"

	"aenv/internal/pool"
	"aenv/internal/wait"
)

// Sector divides the size of every disk.
const Sector = 512

const (
	// A device's size is fixed when it is made, so each of the spareSizes that were
	// last asked for has sparesPerSize devices in reserve.
	spareSizes    = 4
	sparesPerSize = 3
	// fillDelay keeps the making of spares out of the start that first asked for their size.
	fillDelay = 250 * time.Millisecond
)

// Device is the content of a disk. Calls are concurrent, cover whole sectors inside
// Size, and transfer all of p or fail. Under a context that has ended, they fail
// rather than wait; such a call is then repeated.
type Device interface {
	Size() int64
	ReadAt(ctx context.Context, p []byte, off int64) error
	WriteAt(ctx context.Context, p []byte, off int64) error
}

// Config describes a Server.
type Config struct {
	// Dir holds the links to the disks. It is for one Server at a time, and marks
	// that server's devices for the next one.
	Dir string
	// Deadline is how long a request may take before it gives EIO. The kernel sets none.
	Deadline time.Duration
	// Holder is a command that calls Hold.
	Holder []string
}

// Server makes disks. Its methods may run concurrently.
type Server struct {
	cfg     Config
	control control
	owner   uint64
	holder  holder
	reads   atomic.Uint64

	working sync.WaitGroup
	mu      sync.Mutex
	spares  *simplelru.LRU[int64, spares] // by their size
}

type spares struct {
	*pool.Pool[*Disk]
	stop context.CancelFunc
}

// Open removes the devices that a dead server left, and tries a new one out.
func Open(cfg Config) (*Server, error) {
	c, err := openControl()
	if err != nil {
		return nil, err
	}
	s := &Server{cfg: cfg, control: c, holder: holder{command: cfg.Holder}}
	s.spares, _ = simplelru.NewLRU(spareSizes, func(_ int64, old spares) { old.stop() }) // fails only for a size below 1
	if s.owner, err = clean(c, cfg.Dir); err == nil {
		err = s.try()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Clear removes what a dead server left, for a successor that does not use ublk.
func Clear(dir string) error {
	if _, err := os.Stat(dir); err != nil {
		return nil // no server has been here
	}
	if c, err := openControl(); err == nil {
		defer c.close()
		if _, err := clean(c, dir); err != nil {
			return err
		}
	}
	return os.RemoveAll(dir)
}

// clean empties dir, removes its devices, and returns their mark.
func clean(c control, dir string) (owner uint64, err error) {
	var stat unix.Stat_t
	if err := errors.Join(os.MkdirAll(dir, 0o700), unix.Stat(dir, &stat)); err != nil {
		return 0, err
	}
	links, err := os.ReadDir(dir)
	for _, link := range links {
		err = errors.Join(err, os.Remove(filepath.Join(dir, link.Name())))
	}
	owner = stat.Dev<<40 ^ stat.Ino // not the path, which two containers may share
	for _, id := range c.owned(owner) {
		slog.Info("clearing a dead ublk device", "device", id)
		err = errors.Join(err, c.stop(id), c.delete(id))
	}
	return owner, err
}

func (s *Server) try() error {
	d, err := s.newDisk(maxRequest)
	if err != nil {
		return err
	}
	return errors.Join(<-s.holder.send("Release", d.node()), d.destroy())
}

// Reads counts the read requests so far.
func (s *Server) Reads() uint64 { return s.reads.Load() }

// Add serves a device under a name that starts with label.
func (s *Server) Add(label string, device Device) (*Disk, error) {
	size := device.Size()
	if size <= 0 || size%Sector != 0 {
		return nil, fmt.Errorf("a ublk disk of %d bytes is not a whole number of sectors", size)
	}
	d := s.take(size)
	if d == nil {
		var err error
		if d, err = s.newDisk(size); err != nil {
			return nil, err
		}
	}
	if err := d.bind(filepath.Join(s.cfg.Dir, label+"."+rand.Text()[:12]), device); err != nil {
		d.Remove()
		return nil, err
	}
	return d, nil
}

// take returns a spare or nil, and has more of its size made.
func (s *Server) take(size int64) *Disk {
	s.mu.Lock()
	defer s.mu.Unlock()
	if known, ok := s.spares.Get(size); ok {
		d, _ := known.Take(pool.Any)
		return d
	}
	warn := func(err error) {
		if err != nil {
			slog.Warn("cannot keep spare disks", "error", err)
		}
	}
	p := pool.New(pool.Recipe[*Disk]{
		Size: sparesPerSize, Make: func(context.Context) (*Disk, error) { return s.newDisk(size) }, Discard: func(d *Disk) { warn(d.destroy()) }, Failed: warn,
	})
	ctx, stop := context.WithCancel(context.Background())
	s.spares.Add(size, spares{p, stop})
	s.working.Go(func() {
		if wait.For(ctx, fillDelay) {
			p.Run(ctx)
		}
	})
	return nil
}

// Close returns once all devices are gone. Remove all disks first.
func (s *Server) Close() {
	s.spares.Purge()
	s.working.Wait()
	s.holder.close()
	s.control.close()
}
