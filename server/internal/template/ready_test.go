package template

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStockReadyCommandsWithoutTheirPrograms(t *testing.T) {
	require.Equal(t, "8080", stockPort.FindStringSubmatch(`[ -n "$(ss -Htuln sport = :8080)" ]`)[1])
	require.Equal(t, "my app", stockProcess.FindStringSubmatch(`pgrep 'my app' > /dev/null`)[1])
	require.Nil(t, stockProcess.FindStringSubmatch(`pgrep a'; reboot; ' > /dev/null`))
	require.False(t, inGuest("http://example.test:80/"))

	passes := func(script string, arg any) bool {
		return exec.CommandContext(t.Context(), "/bin/sh", "-c", fmt.Sprintf(script, arg)).Run() == nil
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	require.True(t, passes(portScript, listener.Addr().(*net.TCPAddr).Port))
	require.False(t, passes(portScript, conn.LocalAddr().(*net.TCPAddr).Port))

	own, err := os.ReadFile("/proc/self/comm")
	require.NoError(t, err)
	require.True(t, passes(processScript, strings.TrimSpace(string(own))))
	require.False(t, passes(processScript, "no such process"))
}
