package sandbox

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"aenv/server/api"
)

const endingVersion = 1

type endingFile struct {
	Version int `json:"version"`
	api.Ending
}

// endingDir keeps the latest endings, in one JSON file each. Its methods may run concurrently.
type endingDir struct {
	dir   string
	limit int

	mu  sync.Mutex
	ids []string // oldest first
	// unsaved are those for which the disk had no room.
	unsaved map[string]api.Ending
}

var idPattern = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

func openEndings(dir string, limit int) (*endingDir, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	d := &endingDir{dir: dir, limit: limit, unsaved: map[string]api.Ending{}}
	written := map[string]time.Time{}
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".json.new") {
			_ = os.Remove(filepath.Join(dir, entry.Name())) // half written
		}
		if id, ok := strings.CutSuffix(entry.Name(), ".json"); ok {
			info, err := entry.Info()
			if err != nil {
				return nil, err
			}
			d.ids, written[id] = append(d.ids, id), info.ModTime()
		}
	}
	slices.SortStableFunc(d.ids, func(a, b string) int { return written[a].Compare(written[b]) })
	return d, nil
}

func (d *endingDir) path(id string) string { return filepath.Join(d.dir, id+".json") }

// add keeps an ending in place of the oldest. After an error it is in memory only,
// until a later add or flush has stored it.
func (d *endingDir) add(e api.Ending) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.ids = append(d.ids, e.SandboxID); len(d.ids) > d.limit; d.ids = d.ids[1:] {
		delete(d.unsaved, d.ids[0])
		_ = os.Remove(d.path(d.ids[0])) // or else after the next start
	}
	d.unsaved[e.SandboxID] = e
	return d.saveAll()
}

// remove forgets what a stale copy of a sandbox has come to, when the real one arrives.
func (d *endingDir) remove(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.unsaved, id)
	_ = os.Remove(d.path(id)) // there is hardly ever one
}

func (d *endingDir) flush() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.saveAll()
}

func (d *endingDir) saveAll() error {
	for id, e := range d.unsaved {
		data, err := json.Marshal(endingFile{endingVersion, e})
		if err == nil {
			err = replaceFile(d.path(id), data, false)
		}
		if err != nil {
			return err
		}
		delete(d.unsaved, id)
	}
	return nil
}

// get takes an ending that is damaged, or of a later release, for none.
func (d *endingDir) get(id string) (api.Ending, bool) {
	d.mu.Lock()
	e, ok := d.unsaved[id]
	d.mu.Unlock()
	if ok || !idPattern.MatchString(id) {
		return e, ok
	}
	var file endingFile
	data, err := os.ReadFile(d.path(id))
	if err != nil || json.Unmarshal(data, &file) != nil || file.Version != endingVersion {
		return api.Ending{}, false
	}
	return file.Ending, true
}

// has reports whether a sandbox has ended, even if its ending cannot be read.
func (d *endingDir) has(id string) bool {
	_, err := os.Stat(d.path(id))
	return err == nil
}
