package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/blockdev/blockd"
	"aenv/server/api"
)

// usage is what one process holds. Its memory is counted without the chunk cache,
// which has its own bound.
type usage struct{ CacheKiB, HeapKiB, ResidentKiB, Goroutines, Threads, Descriptors int }

func usageOf(t *testing.T, kind string) (u usage) {
	t.Helper()
	pid := processesOf(kind)[0]
	conn, err := net.Dial("unix", fmt.Sprintf("@%s.%d", suitePath("points"), pid))
	require.NoError(t, err)
	defer conn.Close()
	_, err = fmt.Fscan(conn, &u.HeapKiB, &u.Goroutines)
	require.NoError(t, err)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	field := func(name string) int {
		value, err := strconv.Atoi(string(regexp.MustCompile(name + `:\s*(\d+)`).FindSubmatch(status)[1]))
		require.NoError(t, err)
		return value
	}
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	require.NoError(t, err)
	u.ResidentKiB, u.Threads, u.Descriptors = field("RssAnon"), field("Threads"), len(files)
	if kind == blockServer {
		u.CacheKiB = int(blockStatus(t).Cache.MemoryBytes >> 10)
		u.HeapKiB, u.ResidentKiB = u.HeapKiB-u.CacheKiB, u.ResidentKiB-u.CacheKiB
	}
	return u
}

func blockStatus(t *testing.T) (status blockd.Status) {
	t.Helper()
	socket := filepath.Join(homePath(), "run", "blocks", "blockd.sock")
	web := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) },
	}}
	resp, err := web.Post("http://blockd/v1/status", "application/json", strings.NewReader("{}"))
	require.NoError(t, err)
	defer resp.Body.Close()
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&status))
	return status
}

// slack is what may differ between two moments of rest, however many cycles lie
// between them: idle connections, threads that Go keeps, and pooled buffers.
var slack = usage{HeapKiB: 1024, ResidentKiB: 8 << 10, Goroutines: 20, Threads: 10, Descriptors: 10}

func (u usage) within(before usage) bool {
	return u.HeapKiB <= before.HeapKiB+slack.HeapKiB && u.ResidentKiB <= before.ResidentKiB+slack.ResidentKiB &&
		u.Goroutines <= before.Goroutines+slack.Goroutines && u.Threads <= before.Threads+slack.Threads &&
		u.Descriptors <= before.Descriptors+slack.Descriptors
}

// allocatedKiB leaves out what is mounted below dir, and the cache, which has its own bound.
func allocatedKiB(dir string) (total int64) {
	_ = filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if path == filepath.Join(dir, "run", "blocks", "mnt") || path == filepath.Join(dir, "cache") {
			return fs.SkipDir
		}
		if err == nil {
			total += info.Sys().(*syscall.Stat_t).Blocks / 2
		}
		return nil
	})
	return total
}

func TestCyclesLeaveNothing(t *testing.T) {
	const warmUp = 10 // fills the caches and all that is bounded by the number of endings
	n := newNode(t, config{keptEndings: warmUp / 2})
	cycle := func(count int) {
		var clients errgroup.Group
		clients.SetLimit(4)
		for i := range count {
			clients.Go(func() error {
				sandbox, err := n.Create(t.Context(), api.NewSandbox{TemplateID: "base"})
				if err != nil {
					return err
				}
				b := &box{Sandbox: sandbox, t: t, node: n}
				if i%10 == 0 { // through the proxy, and onto the disk
					_, err = b.try("echo x >/data/x; sync")
				}
				return errors.Join(err, b.delete())
			})
		}
		require.NoError(t, clients.Wait())
		n.clear(t)
		n.Close()
	}
	disk := func() int64 { return allocatedKiB(n.home) + allocatedKiB(n.repo()) }
	cycle(warmUp)
	before := map[string]usage{apiProcess: usageOf(t, apiProcess), blockServer: usageOf(t, blockServer)}
	diskBefore := disk()
	cycle(cycles)
	t.Logf("disk: before %d KiB, after %d KiB", diskBefore, disk())
	for kind, before := range before {
		var after usage
		eventually(t, "the "+kind+" to hold no more than before", func() error {
			if after = usageOf(t, kind); !after.within(before) {
				return fmt.Errorf("before %+v, after %+v", before, after)
			}
			return nil
		})
		t.Logf("%s: before %+v, after %d cycles %+v", kind, before, cycles, after)
	}
	require.LessOrEqual(t, disk(), diskBefore+32, "a pin or a directory may have grown by a few blocks, and no more")
}
