// Package blockd is the block server and its client.
//
// One block server runs per node, in a process of its own that outlives its
// clients. It owns the cache and staging, serves the memory of every run as a file
// on one FUSE mount and its disks there or through ublk, and commits captures to
// the repository.
//
// Errors keep their class across the socket: ErrFull, and the repository's
// ErrNotFound, ErrCorrupt, ErrConflict, ErrInvalid and ErrVersion. The name of a
// run or a capture has 1 to 128 letters, digits, '.', '_' or '-', and does not
// start with a dot.
package blockd

import (
	"time"

	"aenv/blockdev/registry"
	"aenv/p2p"
	"aenv/repo"
	"aenv/repo/staging"
)

// ErrFull means that staging has no room for another capture until others have
// been committed or dropped.
var ErrFull = staging.ErrFull

// The values of Config.Disks.
const (
	Auto = "auto" // ublk where it works, and FUSE elsewhere
	FUSE = "fuse"
	Ublk = "ublk"
)

// Config describes a block server. No directory may lie inside another.
type Config struct {
	Repo       string // the repository's location
	RunDir     string // for the socket, locks, log and mount point
	StagingDir string
	CacheDir   string
	CacheBytes int64
	// StagingBytes bounds the blocks allocated in staging when a capture
	// begins. Zero leaves only the file system's free space as the bound.
	StagingBytes int64
	// DiskQuota bounds what the disks of one run hold in staging, with the
	// uncommitted captures below them. Zero means the size of those disks.
	DiskQuota int64
	// Disks says how disks are served. Empty means Auto.
	Disks string
	// ReadDeadline is the longest outage of the store that a read outlasts. It
	// gives EIO a tenth later. Zero means 10 minutes.
	ReadDeadline time.Duration
	// Registry says how remote layers are reached.
	Registry registry.Options
	// P2P is on if it has an address.
	P2P p2p.Config `json:",omitzero"`
}

// Source is what a run starts from. It is either a manifest or a capture.
type Source struct {
	Manifest repo.Digest `json:",omitzero"`
	Capture  string      `json:",omitempty"`
	// Record has the run's reads noted for SaveRecording. It needs a manifest. The
	// run is slow, and shares no memory with others.
	Record bool `json:",omitempty"`
	// DiskOnly sets the source's memory and device state aside, for a new boot.
	DiskOnly bool `json:",omitempty"`
	// Modules is a manifest whose root volume a new boot gets as its repo.ModulesVolume.
	Modules repo.Digest `json:",omitzero"`
	// MemoryOnly serves no disks, for a run that only warms the page cache.
	MemoryOnly bool `json:",omitempty"`
	// Shared says that several runs start from it, so that a capture is committed as
	// if it had been sealed as Shared.
	Shared bool `json:",omitempty"`
	// Patched lets the server give the memory as Files.Patch, for a run that has the
	// source to itself.
	Patched bool `json:",omitempty"`
	// Uncounted leaves the run's reads out of Demand.
	Uncounted bool `json:",omitempty"`
}

// Files are the paths of a run's volumes, valid until CloseRun.
type Files struct {
	Disks  []string // files, or links to block devices; writable and the run's own; the root disk is first
	Memory string   // immutable, and one inode for all runs of the source
	State  string   // likewise; empty if the source has no device state
	// Modules is likewise shared, and empty if the source has no repo.ModulesVolume.
	Modules string `json:",omitempty"`
	// Patch, if set, holds pages to write over a private mapping of Memory, which
	// then is an ancestor's that other runs map too.
	Patch        string   `json:",omitempty"`
	PatchExtents []Extent `json:",omitempty"`
}

// Target says where the VMM writes a capture. Neither file exists yet.
type Target struct {
	State  string
	Memory string
	// Stale are pages whose earlier capture or patch does not count, as the guest had
	// freed them. If it has written one since, it must be captured even if it is unchanged.
	// It may be nil; as a pointer it keeps this type comparable.
	Stale *[]Extent `json:",omitempty"`
}

// Extent is a run of changed memory. Extents are sorted by Offset, disjoint,
// and aligned to 512 bytes.
type Extent struct {
	Offset     int64 // in Files.Memory
	Length     int64
	FileOffset int64 // in Target.Memory
}

// Seal describes what the VMM has written to a Target.
type Seal struct {
	Machine repo.Machine
	Memory  []Extent
	// Shared marks a fork point or a template. It is committed as layers of its
	// own, once, and all its descendants stack on those.
	Shared bool
	// DisksOnly captures the disks alone. The VMM writes nothing and may run on.
	DisksOnly bool
	// DropFree lets the commit leave out the pages that the guest has freed. It promises
	// that the run's later captures heed Target.Stale.
	DropFree    bool
	Annotations map[string]string
}

// Status is what the server holds.
type Status struct {
	PID          int
	Disks        string   // FUSE or Ublk
	Runs         []string // sorted
	Begun        []string // captures that are not sealed yet; sorted
	Captures     []string // sealed and usable; sorted
	StagingBytes int64    // allocated blocks, without reservations
	Reads        uint64   // requests from the kernel since the server started
	Cache        CacheStatus
	Peering      Peering `json:",omitzero"`
}

// Peering is what other nodes need to know of a server with P2P on.
type Peering struct {
	Key   string
	Packs []string // that it has lately committed
}

// CacheStatus counts chunks since the server started, and gives present sizes.
type CacheStatus struct {
	MemoryHits, DiskHits, Misses  int64
	Prefetched, FromPeers         int64
	Damaged, FailedFills, Evicted int64
	MemoryBytes, DiskBytes        int64
	DiskError                     string // why nothing is being cached on disk
}
