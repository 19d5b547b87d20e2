package vmm

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"golang.org/x/sys/unix"
)

// Console is the FIFO, in the VMM's directory, that takes its output.
const Console = "console.fifo"

const (
	logName = "console.log"
	// The log is cut down to its last logKeep bytes when it passes logLimit.
	logLimit = 128 << 10
	logKeep  = 32 << 10
	// An error quotes at most this much of the log.
	quoteLines = 12
	quoteWidth = 300
)

// console copies a VMM's output into a bounded log. While no process does
// that, the VMM drops what the FIFO does not take, and never waits.
type console struct {
	fifo    *os.File
	log     *os.File
	size    int64
	spoke   chan struct{} // signalled by any output
	drained chan struct{}
}

// createConsole also returns the VMM's end of the FIFO.
func createConsole(dir string, ignoresSIGPIPE bool) (*console, *os.File, error) {
	path := filepath.Join(dir, Console)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, nil, &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	c, err := openConsole(dir)
	if err != nil {
		return nil, nil, err
	}
	mode := unix.O_RDWR // As a reader of its own output it never gets the signal.
	if ignoresSIGPIPE {
		mode = unix.O_WRONLY
	}
	fd, err := unix.Open(path, mode|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		c.close()
		return nil, nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	// Unlike OpenFile, NewFile hands the descriptor to a child still non-blocking.
	return c, os.NewFile(uintptr(fd), path), nil
}

func openConsole(dir string) (*console, error) {
	c := &console{spoke: make(chan struct{}, 1), drained: make(chan struct{})}
	var err error
	if c.fifo, err = os.OpenFile(filepath.Join(dir, Console), os.O_RDONLY|unix.O_NONBLOCK, 0); err != nil {
		return nil, err
	}
	if c.log, err = os.OpenFile(filepath.Join(dir, logName), os.O_RDWR|os.O_CREATE, 0o600); err == nil {
		c.size, err = c.log.Seek(0, io.SeekEnd)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *console) drain() {
	defer close(c.drained)
	buf := make([]byte, 4<<10)
	for {
		n, err := c.fifo.Read(buf)
		if err != nil {
			return
		}
		c.append(buf[:n])
		select {
		case c.spoke <- struct{}{}:
		default:
		}
	}
}

// append ignores errors: a full disk must not hold up the guest.
func (c *console) append(data []byte) {
	if c.size+int64(len(data)) > logLimit {
		data = slices.Concat(c.tail(logKeep), data)
		c.size = 0
		_ = c.log.Truncate(int64(len(data)))
	}
	n, _ := c.log.WriteAt(data, c.size)
	c.size += int64(n)
}

func (c *console) tail(limit int64) []byte {
	data := make([]byte, min(limit, c.size))
	n, _ := c.log.ReadAt(data, c.size-int64(len(data)))
	return data[:n]
}

// Quote is the end of an error message: a console's last lines, without control characters.
type Quote string

func (q Quote) Error() string { return string(q) }

// finish reads what an exited VMM left.
func (c *console) finish() Quote {
	// The end of file comes at once, unless a child of the VMM holds the FIFO.
	_ = c.fifo.SetReadDeadline(time.Now().Add(time.Second))
	<-c.drained
	return quote(string(c.tail(logKeep)))
}

func quote(log string) Quote {
	log = strings.TrimSpace(strings.Map(func(r rune) rune {
		if r == '\n' || unicode.IsPrint(r) {
			return r
		}
		return -1
	}, log))
	if log == "" {
		return ""
	}
	lines := strings.Split(log, "\n")
	var quoted strings.Builder
	quoted.WriteString("; its last output:")
	headline := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, "Kernel panic") })
	for i, line := range lines {
		// The reason for a panic comes long before the end of its trace.
		if i == headline || i >= len(lines)-quoteLines {
			fmt.Fprintf(&quoted, "\n%.*s", quoteWidth, line)
		}
	}
	return Quote(quoted.String())
}

func (c *console) close() {
	c.fifo.Close()
	c.log.Close()
}
