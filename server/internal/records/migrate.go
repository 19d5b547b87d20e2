package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"
)

// LastAlive is the key, in the table Node, of a time just before the node stopped.
const LastAlive = "alive"

// oldNames match the files in which releases before the database kept each table's
// records, in a directory of the table's name. The group is the key.
var oldNames = map[string]*regexp.Regexp{
	"sandboxes": regexp.MustCompile(`^([a-z0-9]+)\.json(?:\.damaged)?$`),
	"endings":   regexp.MustCompile(`^([a-z0-9]+)\.json$`),
	"replies":   regexp.MustCompile(`^([0-9a-f]+)$`),
	"builds":    regexp.MustCompile(`^([0-9a-f-]+)\.json$`),
}

// guard makes such a release refuse the home, where it would take every sandbox for gone.
const guard, guardText = "sandboxes/moved-to-records.db.json", `{"version": 2}`

type oldFile struct {
	table, key, path string
	written          time.Time
}

// oldFiles lists them, oldest first.
func oldFiles(home string) (files []oldFile, err error) {
	for table, pattern := range oldNames {
		entries, err := os.ReadDir(filepath.Join(home, table))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if match := pattern.FindStringSubmatch(entry.Name()); match != nil {
				info, err := entry.Info()
				if err != nil {
					return nil, err
				}
				files = append(files, oldFile{table, match[1], filepath.Join(home, table, entry.Name()), info.ModTime()})
			}
		}
	}
	slices.SortFunc(files, func(a, b oldFile) int { return a.written.Compare(b.written) })
	return files, nil
}

// importOldFiles copies them byte for byte.
func (db *DB) importOldFiles(home string) error {
	files, err := oldFiles(home)
	if err != nil || len(files) == 0 {
		return err
	}
	for _, f := range files {
		value, err := os.ReadFile(f.path)
		place := struct{ EndedAt time.Time }{f.written} // endings are listed by that
		if _ = json.Unmarshal(value, &place); err == nil {
			err = db.write(fmt.Sprintf(put, f.table), f.key, place.EndedAt.UnixNano(), string(value))
		}
		if err != nil {
			return err
		}
	}
	last := files[len(files)-1].written
	return db.write(fmt.Sprintf(put, db.Node.name), LastAlive, last.UnixNano(), last.Format(time.RFC3339Nano))
}

// removeOldFiles follows a durable import, also one that a crash has cut short here.
func removeOldFiles(home string) error {
	if text, _ := os.ReadFile(filepath.Join(home, guard)); string(text) != guardText {
		if err := errors.Join(os.MkdirAll(filepath.Join(home, "sandboxes"), 0o700), os.WriteFile(filepath.Join(home, guard), []byte(guardText), 0o600)); err != nil {
			return err
		}
	}
	files, err := oldFiles(home)
	for _, f := range files {
		err = errors.Join(err, os.Remove(f.path))
	}
	return errors.Join(err, os.RemoveAll(filepath.Join(home, "endings")), os.RemoveAll(filepath.Join(home, "replies")))
}
