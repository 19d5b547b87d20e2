package network

import (
	"context"
	"encoding/binary"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"aenv/runtime/network/addr"
)

func needRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: network namespaces need root")
	}
}

func newNamespace(t *testing.T) *Namespace {
	needRoot(t)
	n, err := New()
	require.NoError(t, err)
	t.Cleanup(func() { n.Close() })
	return n
}

// plugIn does what a VMM and its plug-in do, and returns the guest's end of the link.
func plugIn(t *testing.T, n *Namespace) *os.File {
	var fd int
	require.NoError(t, n.Do(func() (err error) { fd, err = openTap(); return err }))
	require.NoError(t, n.Activate())
	require.NoError(t, unix.SetNonblock(fd, true))
	tap := os.NewFile(uintptr(fd), Tap)
	t.Cleanup(func() { tap.Close() })
	require.NoError(t, tap.SetReadDeadline(time.Now().Add(time.Minute)))
	return tap
}

func inode(t *testing.T, n *Namespace) uint64 {
	var stat unix.Stat_t
	require.NoError(t, n.Do(func() error { return unix.Stat(threadNamespace, &stat) }))
	return stat.Ino
}

func TestFirstFrameIsTheFirstSYN(t *testing.T) {
	for range 10 {
		n := newNamespace(t)
		tap := plugIn(t, n)
		ctx, cancel := context.WithCancel(t.Context())
		dialled := make(chan error)
		go func() {
			_, err := n.Dial(ctx, 4321)
			dialled <- err
		}()
		frame := make([]byte, 1500)
		_, err := tap.Read(frame)
		require.NoError(t, err)
		cancel()
		require.ErrorIs(t, <-dialled, context.Canceled)

		require.Equal(t, addr.GuestMAC, net.HardwareAddr(frame[:6]).String())
		require.Equal(t, addr.GatewayMAC, net.HardwareAddr(frame[6:12]).String())
		require.EqualValues(t, unix.ETH_P_IP, binary.BigEndian.Uint16(frame[12:]), "ARP or IPv6 came first")
		require.Equal(t, addr.GatewayIP, net.IP(frame[26:30]).String())
		require.Equal(t, addr.GuestIP, net.IP(frame[30:34]).String())
		require.EqualValues(t, 4321, binary.BigEndian.Uint16(frame[36:]))

		var link netlink.Link
		require.NoError(t, n.Do(func() (err error) { link, err = netlink.LinkByName(Tap); return err }))
		require.Zero(t, link.Attrs().Statistics.TxDropped)
	}
}

func TestNoWayOut(t *testing.T) {
	n := newNamespace(t)
	plugIn(t, n)
	var routes []netlink.Route
	require.NoError(t, n.Do(func() (err error) { routes, err = netlink.RouteList(nil, netlink.FAMILY_ALL); return err }))
	require.Len(t, routes, 1)
	require.Equal(t, "169.254.0.20/30", routes[0].Dst.String())
}

func TestThreadsReturn(t *testing.T) {
	home, err := os.Readlink(threadNamespace)
	require.NoError(t, err)
	plugIn(t, newNamespace(t))
	threads, err := os.ReadDir("/proc/self/task")
	require.NoError(t, err)
	for _, thread := range threads {
		if ns, err := os.Readlink("/proc/self/task/" + thread.Name() + "/ns/net"); err == nil {
			require.Equal(t, home, ns)
		}
	}
}

func TestOf(t *testing.T) {
	n := newNamespace(t)
	cmd := exec.Command("sleep", "600")
	require.NoError(t, n.Do(cmd.Start))
	again, err := Of(cmd.Process.Pid)
	require.NoError(t, cmd.Process.Kill())
	require.NoError(t, err)
	require.Equal(t, inode(t, n), inode(t, again))
	require.NoError(t, again.Close())
	require.ErrorIs(t, again.Do(func() error { return nil }), os.ErrClosed)

	require.Error(t, cmd.Wait())
	_, err = Of(cmd.Process.Pid)
	require.ErrorIs(t, err, os.ErrNotExist)
	_, err = Of(os.Getpid())
	require.ErrorContains(t, err, "not in a VM's network namespace")
}
