// Package transcript turns what a guest's command prints into lines that are safe to show.
package transcript

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"aenv/runtime/guest"
)

const (
	// maxLine is where a line is broken, in bytes.
	maxLine = 4096
	// tailLines is how many of the last lines a failure shows.
	tailLines = 20
)

// Failure is a command that ended badly.
type Failure struct {
	Exit guest.Exit
	Tail []string // its last lines
}

func (f *Failure) Error() string {
	how := fmt.Sprint("exit status ", f.Exit.Code)
	if f.Exit.Signal != 0 {
		how = fmt.Sprint("signal: ", f.Exit.Signal)
	}
	return strings.Join(append([]string{how}, f.Tail...), "\n")
}

// Run runs a command, and is otherwise Follow.
func Run(ctx context.Context, d *guest.Daemon, cmd guest.Command, show func(line string)) error {
	p, err := d.Start(ctx, cmd)
	if err != nil {
		return err
	}
	return Follow(p, show)
}

// Follow gives each line of a process's output to show, unless that is nil. If
// the process does not exit with 0, the error is a *Failure.
func Follow(p *guest.Process, show func(line string)) error {
	var tail []string
	take := func(line string) {
		if tail = append(tail[max(0, len(tail)+1-tailLines):], line); show != nil {
			show(line)
		}
	}
	stdout, stderr := &lines{take: take}, &lines{take: take}
	exit, err := p.Wait(stdout, stderr)
	stdout.flush()
	stderr.flush()
	if err == nil && exit.Code != 0 {
		return &Failure{exit, tail}
	}
	return err
}

// lines is a writer that hands on whole lines, but for blank ones.
type lines struct {
	take    func(string)
	pending []byte
}

func (l *lines) Write(p []byte) (int, error) {
	for _, b := range p {
		if b == '\n' {
			l.flush()
			continue
		}
		if bytes.HasSuffix(l.pending, []byte("\r")) && b != '\r' {
			l.pending = l.pending[:0] // a progress bar draws over itself
		}
		// It is not broken inside a character, if that can be helped.
		if over := len(l.pending) - maxLine; over >= 3 || over >= 0 && b&0xc0 != 0x80 {
			l.flush()
		}
		l.pending = append(l.pending, b)
	}
	return len(p), nil
}

func (l *lines) flush() {
	if line := Clean(string(l.pending)); strings.TrimSpace(line) != "" {
		l.take(line)
	}
	l.pending = l.pending[:0]
}

var escapeSequence = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]`)

// Clean returns valid UTF-8 without colours, and without any control character
// but tab and newline.
func Clean(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\t' && r != '\n' {
			return -1
		}
		return r
	}, escapeSequence.ReplaceAllString(text, ""))
}
