package build

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"aenv/server/api"
	"aenv/server/internal/transcript"
)

const (
	levelInfo  = "info"
	levelWarn  = "warn"
	levelError = "error"
	// levelOutput is info that a guest printed. It counts against the limits.
	levelOutput = "output"
)

// Limits of the output in one build's log.
const (
	maxOutputLines = 20_000
	maxOutputBytes = 4 << 20
)

// logger takes a line of a build's log. It may be called concurrently.
type logger func(level, step, message string)

func (l logger) info(step, message string) { l(levelInfo, step, message) }

func (l logger) of(step string) func(string) { return func(line string) { l.info(step, line) } }

func (l logger) output(step string) func(string) {
	return func(line string) { l(levelOutput, step, line) }
}

// journal is a log of bounded size.
type journal struct {
	entries      []api.BuildLogEntry
	lines, bytes int // of output
	full         bool
}

// add returns the entry that a line became, unless it was dropped.
func (j *journal) add(level, step, message string) (entry api.BuildLogEntry, kept bool) {
	if level == levelOutput {
		if j.full {
			return entry, false
		}
		j.lines++
		j.bytes += len(message)
		if level, j.full = levelInfo, j.lines > maxOutputLines || j.bytes > maxOutputBytes; j.full {
			level, message = levelWarn, fmt.Sprintf("Further output is left out: a log holds %d lines of it, and %d MiB", maxOutputLines, maxOutputBytes>>20)
		}
	}
	entry = api.BuildLogEntry{Timestamp: time.Now().UTC(), Level: level, Step: step, Message: transcript.Clean(message)}
	j.entries = append(j.entries, entry)
	return entry, true
}

// readLog returns a log's file up to the first line that a crash has cut.
func readLog(path string) (entries []api.BuildLogEntry, err error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	for decoder := json.NewDecoder(bufio.NewReader(f)); ; {
		var entry api.BuildLogEntry
		if decoder.Decode(&entry) != nil {
			return entries, nil // the end, whole or cut
		}
		entries = append(entries, entry)
	}
}
