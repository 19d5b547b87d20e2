package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/server/api"
)

const recordVersion = 1

// State is where a sandbox is in its life. During a transition it keeps the old one.
type State string

// The states.
const (
	Running State = "running"
	Paused  State = "paused"
	deleted State = "deleted" // only its names in the repository are left to remove
)

// Settings are what a sandbox was asked to be. Its forks inherit them.
type Settings struct {
	Template  string            `json:"template"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	Model     repo.Machine      `json:"model"`
	DiskBytes int64             `json:"diskBytes"`
	// Image and Env are kept for a boot from the disk.
	Image *repo.Image       `json:"image,omitempty"`
	Env   map[string]string `json:"env,omitempty"`
	// AutoPause says whether expiry pauses the sandbox, or deletes it.
	AutoPause         bool `json:"autoPause"`
	AutoPauseDiskOnly bool `json:"autoPauseDiskOnly,omitempty"`
	// IdlePause, unless zero, is how long it may have nothing to do before it is paused.
	IdlePause time.Duration `json:"idlePause,omitempty"`
	// AutoResume lets traffic resume it.
	AutoResume bool `json:"autoResume,omitempty"`
	// Retention, if not zero, is how long it is kept after any pause.
	Retention time.Duration `json:"retention,omitempty"`
	// KeepForever sets the node's own retention aside.
	KeepForever bool    `json:"keepForever,omitempty"`
	Egress      Egress  `json:"egress,omitzero"`
	Ingress     Ingress `json:"ingress,omitzero"`
	// Harm is the latest request that its disks failed in an earlier run, or an ancestor's did.
	Harm string `json:"harm,omitempty"`
}

// Record is all that the node knows of a sandbox. Its maps and slices never change.
type Record struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	Settings
	AccessToken string `json:"accessToken,omitempty"`
	// TrafficToken is set if the sandbox is private.
	TrafficToken string `json:"trafficToken,omitempty"`
	// Lifetime is the timeout that it was created with.
	Lifetime  time.Duration `json:"lifetime,omitempty"`
	CreatedAt time.Time     `json:"createdAt"`
	Origin    api.Origin    `json:"origin"`

	State State `json:"state"`
	// Run counts starts, and tags the resources of each.
	Run       int       `json:"run"`
	StartedAt time.Time `json:"startedAt"`
	EndAt     time.Time `json:"endAt"`
	// ExpiresAt is when a paused sandbox is deleted; zero is never.
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	// A paused sandbox is local while it has a Capture, and durable once it has
	// a Manifest instead.
	Capture  string      `json:"capture,omitempty"`
	Manifest repo.Digest `json:"manifest,omitzero"`
	// DiskOnly says that a paused sandbox has no memory.
	DiskOnly bool `json:"diskOnly,omitempty"`
	// Named says that the repository may hold names for it.
	Named bool `json:"named,omitempty"`
	// Parked says that it was paused only because the node stopped.
	Parked bool `json:"parked,omitempty"`
	// Idle says that it was paused only by its idle policy. To its owner it is running.
	Idle bool `json:"idle,omitempty"`

	Ownership
	Recovery *api.Recovery `json:"recovery,omitempty"`

	Checkpoints []Checkpoint `json:"checkpoints,omitempty"` // oldest first
	// Head is the checkpoint that it has last taken or gone back to, and LastCheckpoint the highest ever.
	Head           int `json:"head,omitempty"`
	LastCheckpoint int `json:"lastCheckpoint,omitempty"`
}

// Shown is the state that the sandbox has for its owner.
func (r *Record) Shown() State {
	if r.Idle {
		return Running
	}
	return r.State
}

// Durable reports whether the sandbox is paused and whole in the repository.
func (r *Record) Durable() bool { return r.State == Paused && r.Capture == "" }

func (r *Record) runName() string {
	if r.Epoch > 0 { // its numbers may have gone back with it
		return fmt.Sprintf("%s.%d-%d", r.ID, r.Epoch, r.Run)
	}
	return fmt.Sprintf("%s.%d", r.ID, r.Run)
}

// tombstone is what is kept of a record until its claim and its names are gone.
func (r *Record) tombstone() Record { return Record{ID: r.ID, State: deleted, Ownership: r.Ownership} }

func (r *Record) source() blockd.Source {
	return blockd.Source{Capture: r.Capture, Manifest: r.Manifest, DiskOnly: r.DiskOnly}
}

// deadline is when the sandbox next changes by itself; zero is never.
func (r *Record) deadline() time.Time {
	if r.Shown() == Running {
		return r.EndAt
	}
	return r.ExpiresAt
}

// recordDir holds one JSON file for each sandbox.
type recordDir string

func (d recordDir) path(id string) string { return filepath.Join(string(d), id+".json") }

// save replaces a record atomically. That outlives the process; sync makes it
// outlive the machine. A durable sandbox's is never torn, even before that.
func (d recordDir) save(r Record) error {
	r.Version = recordVersion
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return replaceFile(d.path(r.ID), data, r.Durable())
}

// replaceFile changes a file in one step or not at all, and leaves no other.
func replaceFile(path string, data []byte, sync bool) error {
	draft := path + ".new"
	err := os.WriteFile(draft, data, 0o600)
	if err == nil && sync {
		err = syncPath(draft)
	}
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = syscall.Unlink(draft) // there may be none
	}
	return err
}

func (d recordDir) sync(id string) error {
	if err := syncPath(d.path(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return syncPath(string(d))
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func (d recordDir) remove(id string) error {
	if err := os.Remove(d.path(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// load reads all records. A damaged one is set aside, and a newer one is an error.
func (d recordDir) load(log *slog.Logger) ([]Record, error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(d))
	if err != nil {
		return nil, err
	}
	var records []Record
	for _, entry := range entries {
		path := filepath.Join(string(d), entry.Name())
		if strings.HasSuffix(path, ".json.new") {
			_ = os.Remove(path) // half written, and overwritten if it stays
		}
		if !strings.HasSuffix(path, ".json") {
			continue
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var r Record
		err = json.Unmarshal(data, &r)
		switch {
		case r.Version > recordVersion:
			return nil, fmt.Errorf("%s was written by a newer release", path)
		case err != nil || d.path(r.ID) != path:
			log.Error("a sandbox's record is damaged, and is set aside", "file", path+".damaged", "error", err)
			if err := os.Rename(path, path+".damaged"); err != nil {
				return nil, err
			}
		default:
			records = append(records, r)
		}
	}
	return records, nil
}
