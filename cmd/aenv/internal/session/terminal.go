package session

import (
	"context"
	"maps"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/term"

	"aenv/runtime/guest"
)

// terminal is our end of a command's terminal. It writes to stdout.
type terminal struct {
	saved   *term.State // nil unless stdin is a terminal, and raw
	resized chan os.Signal

	mu    sync.Mutex
	modes modes
}

// openTerminal makes stdin raw, if the command reads it, and gives the command a like terminal.
func openTerminal(cmd *guest.Command) (t *terminal, err error) {
	t = &terminal{resized: make(chan os.Signal, 1)}
	if fd := int(os.Stdin.Fd()); cmd.Stdin && term.IsTerminal(fd) {
		if t.saved, err = term.MakeRaw(fd); err != nil {
			return nil, err
		}
	}
	signal.Notify(t.resized, syscall.SIGWINCH)
	cmd.Terminal = new(size())
	// Few images know the newer terminals by name, so the default stands in for them.
	if kind := os.Getenv("TERM"); slices.Contains([]string{"dumb", "linux", "vt100", "xterm", "screen", "screen-256color"}, kind) {
		env := map[string]string{"TERM": kind}
		maps.Copy(env, cmd.Env)
		cmd.Env = env
	}
	return t, nil
}

func size() guest.Size {
	for _, f := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(f.Fd())); err == nil && cols > 0 && rows > 0 {
			return guest.Size{Cols: cols, Rows: rows}
		}
	}
	return guest.Size{Cols: 80, Rows: 24}
}

func (t *terminal) isRaw() bool { return t.saved != nil }

// follow passes on changes of size.
func (t *terminal) follow(ctx context.Context, d *guest.Daemon, pid int) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-t.resized:
			_ = d.Resize(ctx, pid, size()) // the next one may get through
		}
	}
}

func (t *terminal) Write(b []byte) (int, error) {
	t.mu.Lock()
	t.modes.watch(b)
	t.mu.Unlock()
	return os.Stdout.Write(b)
}

// close also undoes what a program that was cut off has left switched on.
func (t *terminal) close() {
	signal.Stop(t.resized)
	if t.saved != nil {
		_ = term.Restore(int(os.Stdin.Fd()), t.saved) // it fails only on a terminal that is gone
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if term.IsTerminal(int(os.Stdout.Fd())) {
		_, _ = os.Stdout.WriteString(t.modes.undo())
	}
}

// modes tracks the private modes that a program has changed.
type modes struct {
	changed map[string]bool
	tail    []byte // a sequence may be split between writes
}

var modeChange = regexp.MustCompile(`\x1b\[\?([0-9;]{1,40})([hl])`)

// usual says whether each tracked mode is normally on: the cursor keys, the
// cursor, the mouse, focus events, the second screen and bracketed paste.
var usual = map[string]bool{"1": false, "25": true, "1000": false, "1002": false, "1003": false, "1004": false, "1006": false, "1049": false, "2004": false}

func (m *modes) watch(output []byte) {
	if m.changed == nil {
		m.changed = map[string]bool{}
	}
	text := append(m.tail, output...)
	for _, match := range modeChange.FindAllSubmatch(text, -1) {
		for mode := range strings.SplitSeq(string(match[1]), ";") {
			if on, tracked := usual[mode]; tracked {
				m.changed[mode] = on != (match[2][0] == 'h')
			}
		}
	}
	m.tail = slices.Clone(text[max(len(text)-44, 0):])
}

// undo also ends a line that was left open.
func (m *modes) undo() (text string) {
	for _, mode := range slices.Sorted(maps.Keys(m.changed)) {
		if m.changed[mode] && usual[mode] {
			text += "\x1b[?" + mode + "h"
		} else if m.changed[mode] {
			text += "\x1b[?" + mode + "l"
		}
	}
	if shown := modeChange.ReplaceAll(m.tail, nil); len(shown) > 0 && !strings.ContainsRune("\r\n", rune(shown[len(shown)-1])) {
		text += "\r\n"
	}
	return text
}
