//go:build chaos

package crash

import (
	"io"
	"net"
	"os"
)

// At tells the suite of a step, and waits until that hangs up or kills this process.
func At(point string) {
	conn, err := net.Dial("unix", os.Getenv("AENV_CRASH_SOCKET"))
	if err != nil {
		return
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, point+"\n")
	_, _ = io.Copy(io.Discard, conn)
}
