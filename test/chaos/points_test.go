package chaos

import (
	"bufio"
	"io/fs"
	"net"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// points hears of every crash point that a node's processes pass.
type points struct {
	mu     sync.Mutex
	passed map[string]bool
	armed  string
	held   chan net.Conn
}

func listenForPoints(t *testing.T) *points {
	listener, err := net.Listen("unix", suitePath("points"))
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	p := &points{passed: map[string]bool{}, held: make(chan net.Conn, 1)}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(conn)
		}
	}()
	return p
}

func (p *points) serve(conn net.Conn) {
	line, _ := bufio.NewReader(conn).ReadString('\n')
	point := strings.TrimSpace(line)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.passed[point] = true; point != "" && point == p.armed {
		p.armed = ""
		p.held <- conn
	} else {
		conn.Close()
	}
}

// arm forgets what has been passed, and holds up the next process that comes to the point.
func (p *points) arm(point string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.armed, p.passed = point, map[string]bool{}
}

func (p *points) hasPassed(point string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.passed[point]
}

// strike calls fault while a process waits at the armed point.
func (p *points) strike(t *testing.T, fault func()) {
	t.Helper()
	select {
	case conn := <-p.held:
		defer conn.Close()
		fault()
	case <-time.After(patience):
		require.FailNow(t, "the crash point was never reached")
	}
}

func TestEveryPointBelongsToAnOperation(t *testing.T) {
	inSource, inOperations := map[string]bool{}, map[string]bool{}
	call, root := regexp.MustCompile(`\bcrash\.At\("?([^")]*)`), os.DirFS("../..")
	require.NoError(t, fs.WalkDir(root, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(root, path)
		for _, match := range call.FindAllSubmatch(source, -1) {
			inSource[string(match[1])] = true
		}
		return err
	}))
	for _, op := range operations {
		for _, point := range op.points {
			inOperations[point] = true
		}
	}
	require.Equal(t, inSource, inOperations)
}
