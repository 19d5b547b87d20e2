package ui

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

const (
	redrawEvery = 100 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// Progress redraws one line on stderr, if that is a terminal. It shows the
// bytes written to it, or else the time that has passed.
type Progress struct {
	label    string
	start    time.Time
	total    int64
	status   func(done, total int64, elapsed time.Duration) string
	done     atomic.Int64
	finished chan struct{}
	drawing  sync.WaitGroup

	mu    sync.Mutex
	drawn bool
}

// Start begins to show progress towards total bytes, where 0 is unknown.
func Start(label string, total int64) *Progress { return begin(label, total, status) }

// StartBar begins to show a bar of so many items, which Add fills.
func StartBar(label string, total int) *Progress { return begin(label, int64(total), bar) }

func begin(label string, total int64, status func(done, total int64, elapsed time.Duration) string) *Progress {
	p := &Progress{label: Printable(label), total: total, status: status, start: time.Now(), finished: make(chan struct{})}
	if IsTerminal(os.Stderr) && os.Getenv("TERM") != "dumb" {
		p.drawing.Go(p.redraw)
	}
	return p
}

// While shows progress for as long as work runs.
func While[T any](label string, work func() (T, error)) (T, error) {
	defer Start(label, 0).Finish()
	return work()
}

// Write counts b as done.
func (p *Progress) Write(b []byte) (int, error) {
	p.done.Add(int64(len(b)))
	return len(b), nil
}

// Add counts items as done.
func (p *Progress) Add(items int64) { p.done.Add(items) }

// Done is the number of bytes written.
func (p *Progress) Done() int64 { return p.done.Load() }

// Println writes a line of its own to stderr, above the progress.
func (p *Progress) Println(line string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.erase()
	fmt.Fprintln(os.Stderr, line)
}

// Finish erases the line, making way for the result.
func (p *Progress) Finish() {
	close(p.finished)
	p.drawing.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.erase()
}

func (p *Progress) erase() {
	if p.drawn {
		fmt.Fprint(os.Stderr, eraseLine)
	}
	p.drawn = false
}

func (p *Progress) redraw() {
	tick := time.NewTicker(redrawEvery)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			p.draw()
		case <-p.finished:
			return
		}
	}
}

func (p *Progress) draw() {
	line := []rune(p.label + " " + p.status(p.done.Load(), p.total, time.Since(p.start)))
	if width, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && width > 0 {
		line = line[:min(len(line), width-1)] // a line that wraps cannot be redrawn
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drawn = true
	fmt.Fprint(os.Stderr, eraseLine+string(line))
}

func status(done, total int64, elapsed time.Duration) string {
	if done == 0 {
		return fmt.Sprintf("(%.1f s)", elapsed.Seconds())
	}
	text := Size(done)
	if done <= total {
		text += fmt.Sprintf(" of %s (%d%%)", Size(total), done*100/total)
	}
	return fmt.Sprintf("%s, %s/s", text, Size(int64(float64(done)/elapsed.Seconds())))
}

func bar(done, total int64, elapsed time.Duration) string {
	const width = 20
	return fmt.Sprintf("[%-*s] %d of %d (%.0f s)", width, strings.Repeat("#", int(done*width/total)), done, total, elapsed.Seconds())
}
