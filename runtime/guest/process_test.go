//go:build linux

package guest_test

import (
	"encoding/base64"
	"fmt"
	"maps"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest"
	"aenv/runtime/guest/internal/daemon"
	"aenv/runtime/guest/internal/process"
)

// launch starts a script, and returns its stream and a request that selects it.
func (s *sandbox) launch(script string, extra object, headers ...string) (*stream, object) {
	req := object{"process": object{"cmd": "/bin/bash", "args": []string{"-c", script}}}
	maps.Copy(req, extra)
	events := s.stream("process.Process/Start", s.frames(req), headers...)
	first, _ := events.next()
	pid := at(first, "event", "start", "pid")
	require.NotNil(s, pid, first)
	return events, object{"process": object{"pid": pid}}
}

func (s *sandbox) attach(target object) *stream {
	events := s.stream("process.Process/Connect", s.frames(target))
	first, _ := events.next()
	require.NotNil(s, at(first, "event", "start", "pid"), first)
	return events
}

func with(target object, key string, value any) object {
	return object{"process": target["process"], key: value}
}

type outcome struct {
	output       map[string]string
	end, failure object
}

// until reads events until stop says so, or to the end of the stream.
func (s *stream) until(stop func(output string) bool) outcome {
	o, output := outcome{output: map[string]string{}}, map[string]*strings.Builder{"stdout": {}, "stderr": {}, "pty": {}}
	for last := false; !last && !stop(output["stdout"].String()+output["pty"].String()); {
		var message object
		message, last = s.next()
		o.failure, _ = message["error"].(object)
		if end, ok := at(message, "event", "end").(object); ok {
			o.end = end
		}
		data, _ := at(message, "event", "data").(object)
		for name, encoded := range data {
			require.Nil(s, o.end, "output after the end")
			b, err := base64.StdEncoding.DecodeString(encoded.(string))
			require.NoError(s, err)
			output[name].Write(b)
			o.output[name] = output[name].String()
		}
	}
	return o
}

func (s *stream) finish() outcome { return s.until(func(string) bool { return false }) }

func (s *stream) expect(text string) string {
	o := s.until(func(output string) bool { return strings.Contains(output, text) })
	require.Contains(s, o.output["stdout"]+o.output["pty"], text)
	return o.output["stdout"] + o.output["pty"]
}

func (s *sandbox) awaitDeath(pid string) {
	s.await("the death of "+pid, func() bool {
		stat, err := os.ReadFile("/proc/" + strings.TrimSpace(pid) + "/stat")
		return err != nil || strings.Contains(string(stat), ") Z ")
	})
}

func TestEndEvents(t *testing.T) {
	s := start(t)
	for script, want := range map[string]object{
		"true":       {"exited": true, "status": "exit status 0"},
		"exit 7":     {"exited": true, "exitCode": 7.0, "status": "exit status 7", "error": "exit status 7"},
		"kill -9 $$": {"exitCode": -1.0, "status": "signal: killed", "error": "signal: killed"},
	} {
		events, pid := s.launch(script, nil)
		require.Equal(t, outcome{output: map[string]string{}, end: want}, events.finish())
		require.Equal(t, want, s.attach(pid).finish().end, "a late Connect")
		require.Equal(t, "not_found", s.try("process.Process/SendSignal", with(pid, "signal", "SIGNAL_SIGKILL"))["code"])
	}
}

func TestConcurrentCommandsKeepTheirOwnResults(t *testing.T) {
	s := start(t)
	results, errs := make([]guest.Result, 40), make([]error, 40)
	var wg sync.WaitGroup
	for i := range results {
		wg.Go(func() {
			results[i], errs[i] = s.client.Run(t.Context(), guest.Command{Script: fmt.Sprintf("printf %d; exit %[1]d", i), Token: token})
		})
	}
	wg.Wait()
	for i, result := range results {
		require.NoError(t, errs[i])
		require.Equal(t, guest.Result{Stdout: fmt.Sprint(i), ExitCode: i}, result)
	}
}

func TestBadStarts(t *testing.T) {
	s := start(t)
	for want, config := range map[string]object{
		"cmd is empty":      {},
		"is not in PATH":    {"cmd": "no-such-program"},
		"no such file":      {"cmd": "/no/such/program"},
		"does not exist":    {"cmd": "true", "cwd": "missing"},
		"not a directory":   {"cmd": "true", "cwd": "/dev/null"},
		"must not be empty": {"cmd": "true", "envs": object{"": "x"}},
	} {
		failure := s.stream("process.Process/Start", s.frames(object{"process": config})).failure()
		require.Equal(t, "invalid_argument", failure["code"])
		require.Contains(t, failure["message"], want)
	}
	failure := s.stream("process.Process/Start", s.frames(object{"process": object{"cmd": "true"}}), as("ghost")...).failure()
	require.Equal(t, "unauthenticated", failure["code"])
	require.Equal(t, "not_found", s.stream("process.Process/Connect", s.frames(object{"process": object{"pid": 1}})).failure()["code"])
}

func TestEnvironment(t *testing.T) {
	s := start(t)
	s.write(s.etc+"/hook", process.ProfileScript)
	s.init(guest.Init{Env: map[string]string{"A": "sandbox", "B": "sandbox", "LOGNAME": "sandbox", "PATH": "/opt/x y:/usr/bin:/bin"}})
	events, _ := s.launch("", object{"process": object{
		"cmd": "sh", "envs": object{"B": "command"}, "cwd": "~", "unknownField": 1,
		"args": []string{"-c", `PATH=/reset; . ../hook; echo "$A $B $LOGNAME $USER $HOME $PWD $PATH"`},
	}})
	require.Equal(t, "sandbox command sandbox user "+s.home+" "+s.home+" /opt/x y:/usr/bin:/bin\n", events.finish().output["stdout"])
}

func TestUsers(t *testing.T) {
	s := start(t)
	s.needRoot()
	const who = `echo $(id -u) $(id -G) $USER $PWD`
	for user, want := range map[string]string{
		"":           "4100 4200 4300 user " + s.home,
		"4100":       "4100 4200 4300 user " + s.home,
		"user:extra": "4100 4300 user " + s.home,
		"root":       "0 0 root " + s.etc,
		"4999":       "4999 0 4999 /",
		"4999:4998":  "4999 4998 4999 /",
	} {
		require.Equal(t, want+"\n", s.run(user, who), user)
	}
	for _, user := range []string{"use", "user:ghost", "4294967295", "-1"} {
		_, err := s.client.Run(t.Context(), guest.Command{Script: who, User: user, Token: token})
		require.ErrorIs(t, err, guest.ErrUnknownUser, user)
	}
	require.NoError(t, os.Remove(s.etc+"/passwd"))
	require.Equal(t, "0\n", s.run("", "id -u"), "an image without accounts")
	s.init(guest.Init{User: "4999"})
	s.init(guest.Init{})
	require.Equal(t, "4999\n", s.run("", "id -u"))
}

func TestInput(t *testing.T) {
	s := start(t)
	events, pid := s.launch("cat /dev/stdin", object{"tag": "reader"})
	s.call("process.Process/SendInput", with(pid, "input", object{"stdin": []byte("one ")}))
	events.expect("one ")
	require.Equal(t, "failed_precondition", s.try("process.Process/SendInput", with(pid, "input", object{"pty": []byte("x")}))["code"])

	data := func(text string) object { return object{"data": object{"input": object{"stdin": []byte(text)}}} }
	require.Equal(t, "invalid_argument", s.stream("process.Process/StreamInput", s.frames(data("early"))).failure()["code"])
	reply := s.stream("process.Process/StreamInput", s.frames(
		object{"start": object{"process": object{"tag": "reader"}}}, data("two "), object{"keepalive": object{}}, data("three")))
	require.Nil(t, reply.finish().failure)
	s.call("process.Process/CloseStdin", pid)
	require.Equal(t, "two three", events.finish().output["stdout"])
}

func TestInputToACommandThatDoesNotRead(t *testing.T) {
	s := start(t)
	events, pid := s.launch("until [ -e go ]; do sleep 0.01; done; tr -d '\\0'", nil)
	flood := with(pid, "input", object{"stdin": make([]byte, 1<<20)})
	require.Equal(t, "deadline_exceeded", s.try("process.Process/SendInput", flood, "Connect-Timeout-Ms", "300")["code"])
	s.write(s.home+"/go", "")
	s.call("process.Process/SendInput", with(pid, "input", object{"stdin": []byte("after")}))
	s.call("process.Process/CloseStdin", pid)
	require.Equal(t, "after", events.finish().output["stdout"])
}

func TestSignalsReachTheGroup(t *testing.T) {
	s := start(t)
	for signal, status := range map[string]string{"SIGNAL_SIGKILL": "signal: killed", "SIGNAL_SIGTERM": "signal: terminated"} {
		const script = "sleep 600 & echo $!; wait"
		events, pid := s.launch(script, object{"tag": "t"})
		child := events.expect("\n")
		require.Equal(t, []any{object{"pid": at(pid, "process", "pid"), "tag": "t", "config": object{"cmd": "/bin/bash", "args": []any{"-c", script}}}},
			s.call("process.Process/List", object{})["processes"])
		require.Equal(t, "invalid_argument", s.try("process.Process/SendSignal", pid)["code"])
		s.call("process.Process/SendSignal", with(pid, "signal", signal))
		require.Equal(t, status, events.finish().end["status"])
		s.awaitDeath(child)
		require.Empty(t, s.call("process.Process/List", object{}))
	}
}

func TestTimeoutKillsTheGroup(t *testing.T) {
	s := start(t)
	const script = "sleep 600 & echo $!; wait"
	followed, _ := s.launch(script, nil, "Connect-Timeout-Ms", "2000")
	abandoned, _ := s.launch(script, nil, "Connect-Timeout-Ms", "2000")
	first, second := followed.expect("\n"), abandoned.expect("\n")
	abandoned.Close()
	o := followed.finish()
	require.Nil(t, o.end)
	require.Equal(t, "deadline_exceeded", o.failure["code"])
	s.awaitDeath(first)
	s.awaitDeath(second)
}

func TestBackgroundChildOutlivesItsCommand(t *testing.T) {
	s := start(t)
	events, _ := s.launch(`(until [ -e go ]; do echo more >&2; done; head -c 4M /dev/zero && touch survived) & seq 100000`, nil)
	o := events.finish()
	require.Equal(t, "exit status 0", o.end["status"])
	require.Len(t, strings.Fields(o.output["stdout"]), 100000)
	s.write(s.home+"/go", "")
	s.awaitFile("survived")
}

func TestSlowClientLosesNothing(t *testing.T) {
	s := start(t)
	events, _ := s.launch("sleep 600 & echo $! >child; seq 2000000", nil)
	time.Sleep(time.Second) // lets every buffer on the way fill
	lines := strings.Fields(events.finish().output["stdout"])
	s.run("", "kill $(cat child)")
	require.Len(t, lines, 2000000)
	require.Equal(t, "2000000", lines[len(lines)-1])
}

func TestStalledClientIsDroppedAndTold(t *testing.T) {
	s := serve(t, daemon.Config{Stall: 50 * time.Millisecond})
	s.init(guest.Init{})
	events, _ := s.launch("head -c 256M /dev/zero; touch printed", nil)
	s.awaitFile("printed")
	o := events.finish()
	require.Nil(t, o.end)
	require.Equal(t, "aborted", o.failure["code"])
}

func TestKeepalive(t *testing.T) {
	s := start(t)
	events, pid := s.launch("cat", nil, "Keepalive-Ping-Interval", "1")
	message, _ := events.next()
	require.Equal(t, object{"event": object{"keepalive": object{}}}, message)
	s.call("process.Process/CloseStdin", pid)
	require.NotNil(t, events.finish().end)
}

func TestTerminal(t *testing.T) {
	s := start(t)
	size := func(cols, rows int) object { return object{"size": object{"cols": cols, "rows": rows}} }
	events, pid := s.launch(`stty size </dev/tty; read -r; stty size >"$(tty)"; trap 'seq 20000; exit 5' INT; echo armed; while :; do sleep 0.1; done`,
		object{"pty": size(80, 24)})
	events.expect("24 80")
	s.call("process.Process/Update", with(pid, "pty", size(100, 30)))
	s.call("process.Process/SendInput", with(pid, "input", object{"pty": []byte("\n")}))
	require.Contains(t, events.expect("armed"), "30 100")
	require.Equal(t, "failed_precondition", s.try("process.Process/CloseStdin", pid)["code"])
	s.call("process.Process/SendInput", with(pid, "input", object{"pty": []byte{3}}))
	o := events.finish()
	require.EqualValues(t, 5, o.end["exitCode"])
	require.True(t, strings.HasSuffix(o.output["pty"], "\r\n20000\r\n"))
}

func TestCommandMayCloseItsTerminal(t *testing.T) {
	s := start(t)
	events, _ := s.launch("exec <&- >&- 2>&-; sleep 0.3; exit 6", object{"pty": object{}})
	require.EqualValues(t, 6, events.finish().end["exitCode"])
}
