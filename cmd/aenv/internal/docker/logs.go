package docker

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"iter"
	"math"
	"net/http"
	"os"
	"strconv"
	"time"
)

// entry is a line of a container's log file, and a piece of its command's output.
type entry struct {
	Time   time.Time
	Stream byte
	Data   []byte
	// Offset is how much output the run has had, with this.
	Offset int64
}

type logWriter struct {
	box     *box
	process *stream
	stream  byte
}

// Write never fails, since a command must not wait for the endpoint's disk.
func (w logWriter) Write(data []byte) (int, error) {
	b := w.box
	f, err := os.OpenFile(b.path+logSuffix, os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		defer f.Close()
		line, _ := json.Marshal(entry{time.Now().UTC(), w.stream, data, w.process.Offset()}) // it has nothing that could fail
		var written int
		written, err = f.Write(append([]byte{'\n'}, line...)) // so that a torn line spoils no other
		b.mu.Lock()
		b.logSize += int64(written)
		b.announce()
		b.mu.Unlock()
	}
	if b.ctx.Err() == nil {
		b.complain("log a container's output", err)
	}
	return len(data), nil
}

func (b *box) openLog() (*os.File, error) { return os.Open(b.path + logSuffix) }

func entries(log *os.File, from, to int64) iter.Seq[entry] {
	return func(yield func(entry) bool) {
		lines := bufio.NewScanner(io.NewSectionReader(log, from, to-from))
		for lines.Buffer(nil, math.MaxInt); lines.Scan(); {
			if e := (entry{}); json.Unmarshal(lines.Bytes(), &e) == nil && (e.Stream == stdout || e.Stream == stderr) && !yield(e) {
				return
			}
		}
	}
}

// measureLog learns the size of an adopted container's log, and returns how much of its latest run is there.
func (b *box) measureLog() (read int64, _ error) {
	log, err := b.openLog()
	if err != nil {
		return 0, err
	}
	defer log.Close()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.logSize, err = log.Seek(0, io.SeekEnd); b.state.isUp() {
		for e := range entries(log, b.state.LogStart, b.logSize) {
			read = e.Offset
		}
	}
	return read, err
}

// readLog shows the entries from an offset on, until it has caught up with a state that is the last.
func (b *box) readLog(ctx context.Context, log *os.File, from int64, last func(state) bool, show func(entry)) {
	for ctx.Err() == nil {
		s, size, changed := b.watch()
		for e := range entries(log, from, size) {
			show(e)
		}
		if from = size; last(s) || s.isRemoved() {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// byLine cuts entries at the ends of lines, and says which pieces begin one.
func byLine(show func(e entry, begins bool)) func(entry) {
	var open [3]bool
	return func(e entry) {
		for line := range bytes.Lines(e.Data) {
			e.Data = line
			show(e, !open[e.Stream])
			open[e.Stream] = line[len(line)-1] != '\n'
		}
	}
}

type flushing struct{ call }

func (f flushing) Write(data []byte) (int, error) {
	defer f.flush()
	return f.w.Write(data)
}

func (c call) logs(b *box) error {
	before, size, _ := b.watch()
	out := frames{flushing{c}, before.Config.Tty, [3]bool{stdout: c.flag("stdout"), stderr: c.flag("stderr")}}
	since, badSince := strconv.ParseFloat(cmp.Or(c.query("since"), "0"), 64)
	until, badUntil := strconv.ParseFloat(cmp.Or(c.query("until"), "0"), 64)
	if badSince != nil || badUntil != nil {
		return invalid("since and until must be seconds since 1970")
	} else if out.wanted == [3]bool{} {
		return invalid("you must choose at least one stream")
	}
	log, err := b.openLog()
	if err != nil {
		return err
	}
	defer log.Close()
	skip := 0
	if tail, err := strconv.Atoi(c.query("tail")); err == nil && tail >= 0 { // Docker takes anything else for all
		skip = -tail
		count := byLine(func(_ entry, begins bool) {
			if begins {
				skip++
			}
		})
		for e := range entries(log, 0, size) {
			count(e)
		}
	}
	c.w.Header().Set("Content-Type", out.contentType())
	c.w.WriteHeader(http.StatusOK)
	c.flush()
	lines, stamped, follows := 0, c.flag("timestamps"), c.flag("follow")
	b.readLog(c.r.Context(), log, 0, func(s state) bool { return !follows || !s.isUp() || s.Exits > before.Exits }, byLine(func(e entry, begins bool) {
		if begins {
			lines++
		}
		if at := float64(e.Time.UnixMicro()) / 1e6; lines <= skip || at < since || until > 0 && at > until {
			return
		} else if begins && stamped {
			e.Data = append(e.Time.AppendFormat(nil, "2006-01-02T15:04:05.000000000Z "), e.Data...)
		}
		out.write(e.Stream, e.Data)
	}))
	return nil
}
