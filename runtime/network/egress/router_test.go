package egress

import (
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// hostState lists what a router changes.
func hostState(t *testing.T) []string {
	needRoot(t)
	state := []string{string(must(os.ReadFile("/proc/sys/net/" + forwarding)))}
	for _, link := range must(netlink.LinkList()) {
		state = append(state, link.Attrs().Name)
	}
	check(withFirewall(func(f *firewall) error {
		for _, c := range must(f.ListChains()) {
			state = append(state, fmt.Sprint(c.Table.Name, " ", c.Name, " ", len(must(f.passesIn(c))), " passes"))
		}
		return nil
	}))
	return state
}

func hostFlows(s slot) (n int) {
	for _, flow := range must(netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)) {
		if addressOf(flow.Forward.SrcIP) == s.address() {
			n++
		}
	}
	return n
}

func TestNodesShareAHost(t *testing.T) {
	before := hostState(t)
	first, second := open(t, Options{Open: []string{hostPrivate + echoPort}}), open(t, Options{})
	second.host.turn.Store(first.host.turn.Load()) // both want the same slot
	a, b := first.guest(t, Rules{}), second.guest(t, Rules{})
	a.reaches(siteA, hostPrivate)
	b.reaches(siteA)
	b.isRefused(hostPrivate)

	require.NoError(t, a.link.Close())
	require.NoError(t, first.close())
	b.reaches(siteA)
	b.isRefused(hostPublic)
	require.NoError(t, b.link.Close())
	require.NoError(t, second.close())
	require.Equal(t, before, hostState(t))
}

func TestAnIdleNodeKeepsTheHostsRules(t *testing.T) {
	first, idle := open(t, Options{}), open(t, Options{})
	idle.stop() // or it would repair them
	idle.chores.Wait()
	require.NoError(t, removeUplinks(idle.takeEnded()))
	require.NoError(t, first.close())
	idle.guest(t, Rules{}).reaches(siteA)
}

func TestNodesStartAndStopTogether(t *testing.T) {
	before := hostState(t)
	var nodes sync.WaitGroup
	for range 4 {
		nodes.Go(func() {
			for range 2 {
				check(must(Open(Options{}, 1, slog.New(slog.DiscardHandler))).Close())
			}
		})
	}
	nodes.Wait()
	require.Equal(t, before, hostState(t))
}

func TestAClosedLinkLeavesNothing(t *testing.T) {
	r := open(t, Options{})
	g, other := r.guest(t, Rules{}), r.guest(t, Rules{})
	g.connect(siteA)
	other.connect(siteA)
	require.Equal(t, 1, hostFlows(g.link.uplink.slot))

	g.unplug()
	require.NoError(t, g.link.Close())
	require.Error(t, g.link.SetRules(Rules{}))
	await(t, "the kernel to remove the uplink", func() bool { return !g.link.uplink.exists() })
	require.True(t, r.dropRemoved())
	r.host.forgetFlows()
	require.Zero(t, hostFlows(g.link.uplink.slot))
	require.Equal(t, 1, hostFlows(other.link.uplink.slot))
}

// crash leaves the guest's link to a process that stands in for its VMM, and returns that one's ID.
func (g *guest) crash(r testRouter) int {
	vmm := exec.Command("sleep", "600")
	check(g.link.Namespace().Do(vmm.Start))
	g.t.Cleanup(func() { _ = vmm.Process.Kill(); _ = vmm.Wait() })
	check(g.link.release())
	require.NoError(g.t, r.close())
	return vmm.Process.Pid
}

func (g *guest) adopt(r testRouter, pid int, rules Rules) {
	g.t.Helper()
	link, err := r.Adopt(pid, rules)
	require.NoError(g.t, err)
	g.link = link
	g.t.Cleanup(func() { link.Close() })
}

func TestAdoption(t *testing.T) {
	before := hostState(t)
	rules := Rules{Deny: noInternet, Allow: []string{"a.test", "b.test", "10.0.0.0/8", hostPublic}}
	r := open(t, Options{Open: []string{"10.1.0.0/16"}})
	g := r.guest(t, rules)
	g.lookUp("a.test")
	kept, opened := g.connect(siteA), g.connect("10.1.0.1")

	pid := g.crash(r)
	g.reaches(siteA, "10.1.0.1")
	g.isRefused(siteB, hostPublic, "10.2.0.1")

	r = open(t, Options{Open: []string{"10.2.0.0/16"}})
	g.adopt(r, pid, rules)
	_, err := echo(kept)
	require.NoError(t, err)
	_, err = echo(opened)
	require.ErrorIs(t, err, unix.ECONNRESET)
	require.Contains(t, g.link.Rules().Resolved, "a.test")
	require.Equal(t, siteB, g.lookUp("b.test"))
	g.reaches(siteA, siteB, "10.2.0.1")
	g.isRefused(siteC, "10.1.0.1")
	require.Len(t, must(g.link.firewall.GetSets(linkTable)), 2, "the old sets are gone")

	pid = g.crash(r)
	r = open(t, Options{Offline: true})
	g.adopt(r, pid, Rules{})
	_, err = try(g.ns, "tcp4", siteA+echoPort)
	require.ErrorIs(t, err, unix.ENETUNREACH)

	pid = g.crash(r)
	r = open(t, Options{})
	g.adopt(r, pid, Rules{})
	g.reaches(siteC)
	g.answersTheNode()
	require.NoError(t, g.link.Close())
	require.NoError(t, r.close())
	require.Equal(t, before, hostState(t))
}

func TestAFlushedHostIsRepaired(t *testing.T) {
	g := open(t, Options{}).guest(t, Rules{})
	check(withFirewall(func(f *firewall) error { f.FlushRuleset(); return f.commit() }))
	await(t, "the host's tables", func() bool {
		state := hostState(t)
		return slices.Contains(state, "aenv input 0 passes") && slices.Contains(state, "aenv-fence forward 0 passes")
	})
	g.reaches(siteA)
	g.isRefused(hostPublic)
}

func TestAForwardPolicyOfDrop(t *testing.T) {
	needRoot(t)
	otherFirewall(t, func(f *firewall, table *nftables.Table) {
		c := hook(table, "FORWARD", nftables.ChainHookForward, nftables.ChainPriorityFilter)
		c.Policy = new(nftables.ChainPolicyDrop)
		f.chain(c, rule(flowPeer.is(198, 51, 100, 2), drop)) // a rule that the library cannot read back
	})
	before := hostState(t)
	r := open(t, Options{})
	g := r.guest(t, Rules{})
	g.reaches(siteA)
	_, err := dialFrom(g.ns, "tcp4", siteB+echoPort, silence)
	require.ErrorContains(t, err, "timeout", "the firewall's own rules hold")
	require.NoError(t, open(t, Options{}).close())
	require.Contains(t, hostState(t), "filter FORWARD 2 passes")

	require.NoError(t, g.link.Close())
	require.NoError(t, r.close())
	require.Equal(t, before, hostState(t))
}

func TestOpenSaysWhatItNeeds(t *testing.T) {
	before := hostState(t)
	failed := make(chan error)
	go func() {
		runtime.LockOSThread() // the thread ends with the goroutine
		check(unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
		_, err := Open(Options{}, 1, slog.New(slog.DiscardHandler))
		failed <- err
	}()
	err := <-failed
	require.ErrorIs(t, err, unix.EPERM)
	require.ErrorContains(t, err, "network.offline")
	require.Equal(t, before, hostState(t))
}

func TestPool(t *testing.T) {
	needRoot(t)
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	fds, goroutines := descriptors(), runtime.NumGoroutine()
	r := must(Open(Options{}, 2, slog.New(slog.DiscardHandler)))
	full := func() bool { return r.pool.Len() == 2 }
	await(t, "a full pool", full)
	links := map[slot]*Link{}
	for range 5 {
		l := must(r.Get(Rules{}))
		links[l.uplink.slot] = l
	}
	require.Len(t, links, 5)
	await(t, "a full pool", full)
	for _, l := range links {
		require.NoError(t, l.Close())
	}
	require.NoError(t, r.Close())
	await(t, "all to be released", func() bool { return descriptors() <= fds && runtime.NumGoroutine() <= goroutines+1 })
}

func BenchmarkLink(b *testing.B) {
	r := open(b, Options{})
	list := Rules{Deny: noInternet, Allow: []string{"pypi.org", "*.pythonhosted.org", "198.51.100.0/24"}}
	steps := func(name string, before func(), step func()) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				before()
				b.StartTimer()
				step()
			}
		})
	}
	l := must(r.Get(Rules{}))
	defer func() { l.Close() }()
	steps("Make", func() { l.Close() }, func() { l = must(r.newLink()) })
	fresh := func() { l.Close(); l = must(r.newLink()) }
	steps("Begin", fresh, func() { check(l.Begin(Rules{})) })
	steps("BeginWithRules", fresh, func() { check(l.Begin(list)) })
	steps("SetRules", func() { check(l.SetRules(Rules{})) }, func() { check(l.SetRules(list)) })
	steps("Close", func() { l.Close(); l = must(r.Get(list)) }, func() { l.Close() })
}
