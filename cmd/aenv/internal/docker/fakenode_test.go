package docker

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/api"
	"aenv/server/client"
)

type object = map[string]any

// fakeNode has the image app. Each of its programs prints its arguments, and `hold` then waits for a signal.
type fakeNode struct {
	*httptest.Server
	mu        sync.Mutex
	sandboxes map[string]api.NewSandbox
	processes []*fakeProcess // by PID
	created   int
	active    int // requests that would wake a sandbox
}

type fakeProcess struct {
	sandbox, tag, output string
	code                 int
	ended                context.Context
	end                  context.CancelFunc
}

func (n *fakeNode) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	n.mu.Lock()
	status, reply := n.answer(r, body)
	n.mu.Unlock()
	p, streams := reply.(*fakeProcess)
	if !streams {
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(reply)
		return
	}
	send := func(flag byte, message object) {
		text, _ := json.Marshal(message)
		_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{flag}, uint32(len(text))), text...))
		_ = http.NewResponseController(w).Flush()
	}
	offset, _ := strconv.Atoi(r.Header.Get("Aenv-Output-Offset"))
	w.Header().Set("Aenv-Output-Offset", strconv.Itoa(offset))
	send(0, object{"event": object{"start": object{"pid": status}}})
	send(0, object{"event": object{"data": object{"stdout": []byte(p.output[offset:])}}})
	select {
	case <-p.ended.Done():
		send(0, object{"event": object{"end": object{"exitCode": p.code}}})
		send(2, object{})
	case <-r.Context().Done():
	}
}

// answer returns a process with its PID in place of a status.
func (n *fakeNode) answer(r *http.Request, body []byte) (int, any) {
	if id := r.Header.Get(api.HeaderSandboxID); id != "" {
		return n.answerAsGuest(r, id, body)
	}
	id, verb, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, "/v2"), "/sandboxes/"), "/")
	switch _, lives := n.sandboxes[id]; {
	case r.URL.Path == "/nodes":
		return http.StatusOK, []api.Node{{MachineInfo: api.MachineInfo{CPUArchitecture: "amd64"}}}
	case r.URL.Path == "/images/docker.io/library/app:latest":
		return http.StatusOK, api.Image{Name: "docker.io/library/app:latest", Digest: "sha256:abcd", MemoryMB: 1024, Env: []string{"A=1", "B=2"}, Cmd: []string{"hold", "up"}}
	case r.URL.Path == "/v2/sandboxes":
		var request api.NewSandbox
		_ = json.Unmarshal(body, &request)
		n.created++
		n.sandboxes[fmt.Sprint("s", n.created)] = request
		return http.StatusCreated, api.Sandbox{SandboxID: fmt.Sprint("s", n.created)}
	case verb == "ending" && lives:
		return http.StatusConflict, nil
	case verb == "ending":
		return http.StatusOK, api.Ending{Reason: "vmm_died", Infrastructure: true}
	case !lives:
		return http.StatusNotFound, nil
	case r.Method == http.MethodDelete:
		delete(n.sandboxes, id)
	}
	return http.StatusOK, nil
}

func (n *fakeNode) answerAsGuest(r *http.Request, id string, body []byte) (int, any) {
	if _, lives := n.sandboxes[id]; !lives {
		return http.StatusBadGateway, api.Error{Code: http.StatusBadGateway, Message: "The sandbox was not found"}
	} else if r.Header.Get(api.HeaderPassive) == "" && r.URL.Path != "/health" {
		n.active++
	}
	var in struct {
		Tag     string
		Process struct {
			Cmd, Tag string
			Args     []string
			PID      int
		}
	}
	_ = json.Unmarshal(body[max(0, strings.Index(string(body), `{"`)):], &in)
	signal := func(pid, number int) {
		if p := n.processes[pid]; p.ended.Err() == nil {
			p.code = 128 + number
			p.end()
		}
	}
	switch args := in.Process.Args; filepath.Base(r.URL.Path) {
	case "Start":
		if in.Process.Cmd == "absent" {
			return http.StatusBadRequest, object{"code": "invalid_argument", "message": "no such program"}
		} else if len(args) == 4 && strings.HasPrefix(args[1], "kill") {
			number, _ := strconv.Atoi(args[2])
			pid, _ := strconv.Atoi(args[3])
			signal(pid, number)
		}
		p := &fakeProcess{sandbox: id, tag: in.Tag, output: strings.Join(args, "\n") + "\n"}
		if p.ended, p.end = context.WithCancel(context.Background()); in.Process.Cmd != "hold" {
			p.code, _ = strconv.Atoi(in.Process.Cmd)
			p.end()
		}
		n.processes = append(n.processes, p)
		return len(n.processes) - 1, p
	case "Connect":
		for pid, p := range n.processes {
			if pid > 0 && p.sandbox == id && (pid == in.Process.PID || p.tag == in.Process.Tag) {
				return pid, p
			}
		}
	case "SendSignal":
		signal(in.Process.PID, int(syscall.SIGKILL))
	}
	return http.StatusOK, object{}
}

func (n *fakeNode) locked(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

// user has an endpoint on a fake node.
type user struct {
	*testing.T
	node    *fakeNode
	options Options
	http    *http.Client
	stop    func()
}

func newUser(t *testing.T, adjust ...func(*Options)) *user {
	n := &fakeNode{sandboxes: map[string]api.NewSandbox{}, processes: []*fakeProcess{nil}}
	n.Server = httptest.NewServer(n)
	t.Cleanup(n.Close)
	dir, err := os.MkdirTemp("", "aenv-") // short, for the socket
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	u := &user{T: t, node: n, options: Options{
		Node: client.New(n.URL, "key"), Socket: dir + "/socket", Dir: dir + "/state", Keep: time.Hour, Log: slog.New(slog.DiscardHandler),
	}}
	for _, apply := range adjust {
		apply(&u.options)
	}
	u.http = &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", u.options.Socket)
	}}}
	u.serve()
	return u
}

func (u *user) serve() {
	ctx, cancel := context.WithCancel(context.Background())
	e, err := Listen(ctx, u.options)
	require.NoError(u, err)
	ended := make(chan error)
	go func() { ended <- e.Serve() }()
	u.stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(u, <-ended)
	})
	u.Cleanup(u.stop)
}

// open sends METHOD PATH [BODY], and returns a function that reads the status and the body.
func (u *user) open(request string) (rest func() string) {
	u.Helper()
	parts := append(strings.SplitN(request, " ", 3), "")
	req, err := http.NewRequestWithContext(u.Context(), parts[0], "http://docker/v1.41"+parts[1], strings.NewReader(parts[2]))
	require.NoError(u, err)
	resp, err := u.http.Do(req) //nolint:bodyclose // rest does.
	require.NoError(u, err)
	return func() string {
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(u, err)
		return fmt.Sprint(resp.StatusCode, " ", string(body))
	}
}

func (u *user) expect(request, pattern string) string {
	u.Helper()
	answer := u.open(request)()
	require.Regexp(u, "(?s)^"+pattern, answer, request)
	return answer
}

func (u *user) run(name, settings string) {
	u.Helper()
	u.expect("POST /containers/create?name="+name+` {"Image":"app"`+settings+"}", "201")
	u.expect("POST /containers/"+name+"/start", "204")
}

func (u *user) exec(name, cmd string) (path string) {
	u.Helper()
	return "/exec/" + strings.Split(u.expect("POST /containers/"+name+`/exec {"AttachStdout":true,"Cmd":`+cmd+"}", "201"), `"`)[3]
}

func (u *user) await(request, text string) {
	u.Helper()
	for deadline := time.Now().Add(time.Minute); !strings.Contains(u.open(request)(), text); time.Sleep(5 * time.Millisecond) {
		require.True(u, time.Now().Before(deadline), "%s never gave %q", request, text)
	}
}
