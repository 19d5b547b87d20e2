//go:build chaos

package crash

import (
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/debug"
)

// init lets the suite ask for the KiB of live heap and the number of goroutines.
func init() {
	listener, err := net.Listen("unix", fmt.Sprintf("@%s.%d", os.Getenv("AENV_CRASH_SOCKET"), os.Getpid()))
	if err != nil {
		return
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			runtime.GC() // a sync.Pool takes two collections to empty
			debug.FreeOSMemory()
			var stats runtime.MemStats
			runtime.ReadMemStats(&stats)
			fmt.Fprintln(conn, stats.HeapAlloc>>10, runtime.NumGoroutine())
			conn.Close()
		}
	}()
}
