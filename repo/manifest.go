package repo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"aenv/repo/store"
)

// Limits of a manifest.
const (
	MaxVolume   = 16 << 40 // bytes
	maxVolumes  = 64
	maxLayers   = 255 // in one volume
	maxManifest = 4 << 20
)

// The volumes that a sandbox is made of.
const (
	RootVolume   = "rootfs"
	MemoryVolume = "memory"
	StateVolume  = "state" // the VMM's device state
	// WorkingSetVolume says what to prefetch. It is no device, and may be ignored.
	WorkingSetVolume = "workingset"
	// ModulesVolume holds the modules of the kernel that is in the memory. It is never written.
	ModulesVolume = "kernel-modules"
)

// IsDisk tells the volumes that outlast a boot from those that belong to a running machine.
func IsDisk(volume string) bool {
	return volume != MemoryVolume && volume != StateVolume && volume != WorkingSetVolume && volume != ModulesVolume
}

// Manifest describes a snapshot: an image, a template, or a paused sandbox.
// Everything that it needs is in its volumes.
type Manifest struct {
	// Version is set by Commit.
	Version int `json:"version"`
	// Parent is where the snapshot came from. It may be long gone.
	Parent      Digest            `json:"parent,omitzero"`
	Volumes     []Volume          `json:"volumes"`
	Image       *Image            `json:"image,omitempty"`
	Machine     *Machine          `json:"machine,omitempty"` // nil if there is only a disk
	Annotations map[string]string `json:"annotations,omitempty"`
}

// Volume is a sparse stack of layers. What no layer maps reads as zeros.
type Volume struct {
	Name   string   `json:"name"`
	Size   int64    `json:"size"`
	Layers []Digest `json:"layers,omitempty"` // lowest first
	// Remote layers lie below Layers, lowest first.
	Remote []RemoteLayer `json:"remote,omitempty"`
}

// Image is the environment that an image asks for.
type Image struct {
	Source       string   `json:"source,omitempty"`
	Architecture string   `json:"architecture,omitempty"`
	Env          []string `json:"env,omitempty"`
	User         string   `json:"user,omitempty"`
	WorkDir      string   `json:"workDir,omitempty"`
	Entrypoint   []string `json:"entrypoint,omitempty"`
	Cmd          []string `json:"cmd,omitempty"`
	// Shell, OnBuild and Health, which is the test of a HEALTHCHECK, pass on to builds.
	Shell   []string `json:"shell,omitempty"`
	OnBuild []string `json:"onBuild,omitempty"`
	Health  []string `json:"health,omitempty"`

	// Start is run at each boot. Entrypoint and Cmd are not.
	Start *Start `json:"start,omitempty"`
	// Systemd makes the image's systemd PID 1.
	Systemd bool `json:"systemd,omitempty"`
	// Grown says that a disk may be larger than its file system, which a boot then extends.
	Grown bool `json:"grown,omitempty"`
	// CPUs and MemoryMiB are a sandbox's default size. Zero leaves it to the node.
	CPUs      int `json:"cpus,omitempty"`
	MemoryMiB int `json:"memoryMiB,omitempty"`
	// MaxCPUs and MaxMemoryMiB, unless zero, bound that size.
	MaxCPUs      int `json:"maxCPUs,omitempty"`
	MaxMemoryMiB int `json:"maxMemoryMiB,omitempty"`
	// Drives mount the manifest's disks other than the root, in their order.
	Drives []Drive `json:"drives,omitempty"`
}

// Start is a pair of shell scripts, of which either may be empty.
type Start struct {
	Command string `json:"command,omitempty"` // is left running
	Ready   string `json:"ready,omitempty"`   // is repeated until it succeeds
	User    string `json:"user,omitempty"`
	WorkDir string `json:"workDir,omitempty"`
	// Optional lets a boot succeed if they fail.
	Optional bool `json:"optional,omitempty"`
}

// Drive says where a volume is mounted.
type Drive struct {
	Volume   string `json:"volume"`
	Path     string `json:"path"`
	SubPath  string `json:"subPath,omitempty"` // the only directory that is mounted
	ReadOnly bool   `json:"readOnly,omitempty"`
}

// Machine is what it takes to restore a captured VM.
type Machine struct {
	Runtime   string `json:"runtime"`
	Version   string `json:"version"` // of the VMM
	Model     string `json:"model"`   // the virtual hardware
	CPU       string `json:"cpu"`
	CPUs      int    `json:"cpus"`
	MemoryMiB int    `json:"memoryMiB"`
	Kernel    string `json:"kernel"`
	Guest     string `json:"guest"` // version of the guest daemon
	// KernelInfo is where in the guest's memory its kernel describes its own
	// structures. With it, the pages that the kernel has freed need not be stored.
	KernelInfo uint64 `json:"kernelInfo,omitempty"`
	// Flushed says that the guest wrote its files out just before the capture.
	Flushed bool `json:"flushed,omitempty"`
}

// Volume returns the volume of that name.
func (m *Manifest) Volume(name string) (Volume, bool) {
	for _, v := range m.Volumes {
		if v.Name == name {
			return v, true
		}
	}
	return Volume{}, false
}

// layers lists the layers of all volumes, each once.
func (m *Manifest) layers() []Digest {
	var all []Digest
	seen := map[Digest]bool{}
	for _, v := range m.Volumes {
		for _, d := range v.Layers {
			if !seen[d] {
				seen[d] = true
				all = append(all, d)
			}
		}
	}
	return all
}

var volumeName = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,63}$`)

func (m *Manifest) check() error {
	if len(m.Volumes) == 0 || len(m.Volumes) > maxVolumes {
		return fmt.Errorf("it has %d volumes, and may have 1 to %d", len(m.Volumes), maxVolumes)
	}
	seen := map[string]bool{}
	for _, v := range m.Volumes {
		switch {
		case !volumeName.MatchString(v.Name):
			return fmt.Errorf("volume name %.80q is not 1 to 64 of a-z, 0-9, _ and -", v.Name)
		case seen[v.Name]:
			return fmt.Errorf("it has two volumes named %s", v.Name)
		case v.Size < 0 || v.Size > MaxVolume:
			return fmt.Errorf("volume %s has %d bytes, and the limit is 16 TiB", v.Name, v.Size)
		case len(v.Layers) > maxLayers:
			return fmt.Errorf("volume %s has %d layers, and the limit is %d", v.Name, len(v.Layers), maxLayers)
		}
		if err := checkRemote(v); err != nil {
			return err
		}
		seen[v.Name] = true
	}
	return nil
}

func (m *Manifest) encode() ([]byte, error) {
	versioned := *m
	versioned.Version = Format
	if err := versioned.check(); err != nil {
		return nil, errorf(ErrInvalid, "invalid manifest: %v", err)
	}
	data, err := json.Marshal(versioned)
	if len(data) > maxManifest {
		return nil, errorf(ErrInvalid, "the manifest has %d bytes, and the limit is %d", len(data), maxManifest)
	}
	return data, err
}

func manifestKey(d Digest) string { return shardedKey("manifests", d.Hex()) }

// Manifest reads and verifies a manifest. The caller owns the result.
func (r *Repo) Manifest(ctx context.Context, d Digest) (*Manifest, error) {
	m, _, err := r.manifest(ctx, d)
	return m, err
}

// manifest also returns the stored bytes, which may hold fields of later releases.
func (r *Repo) manifest(ctx context.Context, d Digest) (*Manifest, []byte, error) {
	key := manifestKey(d)
	data, err := r.get(ctx, key, maxManifest)
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil, errorf(ErrNotFound, "%s has no manifest %s", r, d)
	} else if err != nil {
		return nil, nil, err
	}
	if Sum(data) != d {
		return nil, nil, r.damaged(key, errors.New("it does not match its digest"))
	}
	var m Manifest
	if err := r.decodeVersioned(key, data, &m); err != nil {
		return nil, nil, err
	}
	if err := m.check(); err != nil {
		return nil, nil, r.damaged(key, err)
	}
	return &m, data, nil
}

// decodeVersioned reads a JSON record, looking at its version before its shape.
func (r *Repo) decodeVersioned(key string, data []byte, into any) error {
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return r.damaged(key, err)
	}
	if err := r.checkVersion(key, head.Version); err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return r.damaged(key, err)
	}
	return nil
}
