package staging

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"aenv/repo"
)

const (
	recordVersion = 1
	recordName    = "record.json"
	draftName     = "record.draft"
)

// record is all that is needed to serve or commit a capture after a restart.
type record struct {
	Version int `json:"version"`
	// Boot is set until the capture has been synced. Only that boot may trust it.
	Boot string `json:"boot,omitempty"`
	about
	Volumes []recordVolume `json:"volumes"`
}

// about is what a capture says besides its volumes.
type about struct {
	Parent      repo.Digest       `json:"parent,omitzero"`
	Image       *repo.Image       `json:"image,omitempty"`
	Machine     *repo.Machine     `json:"machine,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Shared      bool              `json:"shared,omitempty"`
	Manifest    repo.Digest       `json:"manifest,omitzero"` // once it is committed
}

type recordVolume struct {
	Base repo.Volume `json:"base"`
	// BaseID names the staged file, if any, whose stack Base equals.
	BaseID string       `json:"baseID"`
	Files  []recordFile `json:"files,omitempty"` // lowest first
}

type recordFile struct {
	ID     string `json:"id"`
	Shared bool   `json:"shared,omitempty"`
}

// newRecord needs Area.mu.
func newRecord(about about, tops []*Layer) *record {
	rec := &record{Version: recordVersion, about: about}
	for _, top := range tops {
		staged, base := top.chain()
		v := recordVolume{Base: base.form.Load().volume, BaseID: base.id}
		for _, l := range slices.Backward(staged) {
			v.Files = append(v.Files, recordFile{l.id, l.shared || (l == top && about.Shared)})
		}
		rec.Volumes = append(rec.Volumes, v)
	}
	return rec
}

func (r *record) writeDraft(dir string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, draftName), data, 0o600)
}

func publishDraft(dir string) error {
	return os.Rename(filepath.Join(dir, draftName), filepath.Join(dir, recordName))
}
