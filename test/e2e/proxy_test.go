package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

// servers listens on 8080, on 8081 of the loopback alone, and with TLS on 8443.
// /events sends one event, and the next only once /next has been asked for. /ws
// echoes one short WebSocket message. Any other path gives the request back.
const servers = `
import base64, hashlib, socket, ssl, threading
proceed = threading.Semaphore(0)
def serve(client):
    f = client.makefile("rwb", 0)
    head = b"".join(iter(f.readline, b"\r\n"))
    path = head.split()[1]
    if path == b"/events":
        f.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n")
        proceed.acquire()
        f.write(b"data: two\n\n")
    elif path == b"/ws":
        key = next(l.split()[1] for l in head.splitlines() if l.lower().startswith(b"sec-websocket-key"))
        accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        f.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: " + accept + b"\r\n\r\n")
        start = client.recv(6, socket.MSG_WAITALL)
        data = client.recv(start[1] & 127, socket.MSG_WAITALL)
        f.write(bytes([129, len(data)] + [c ^ start[2 + i % 4] for i, c in enumerate(data)]))
        client.recv(1)
    else:
        if path == b"/next":
            proceed.release()
        f.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(head), head))
    f.close()
    client.close()
def accept(server):
    while True:
        threading.Thread(target=serve, args=server.accept()[:1]).start()
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("tls.pem")
for server in [socket.create_server(("", 8080)), socket.create_server(("127.0.0.1", 8081)), tls.wrap_socket(socket.create_server(("", 8443)), server_side=True)]:
    threading.Thread(target=accept, args=[server]).start()
print("ready", flush=True)
`

// visit sends a GET for a sandbox to the proxy's own port. Headers may set Host.
func (n *node) visit(t *testing.T, path string, headers ...string) *http.Response {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, n.process.SandboxURL()+path, nil)
	require.NoError(t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	return resp
}

func (n *node) expectVisit(t *testing.T, status int, path string, headers ...string) string {
	t.Helper()
	resp := n.visit(t, path, headers...)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Equal(t, status, resp.StatusCode, "%s", text)
	return string(text)
}

func (b *box) host(port string) string { return port + "-" + b.SandboxID + "." + b.Domain }

func TestProxy(t *testing.T) {
	t.Parallel()
	n := sharedNode(t)
	b := n.create(t, "base")
	b.run(`openssl req -x509 -newkey ed25519 -nodes -subj /CN=guest -keyout tls.pem -out tls.crt && cat tls.crt >>tls.pem
cat >servers.py <<'END'` + servers + `END
read -r _ < <(setsid python3 -S servers.py)`)
	serving := b.snapshot("")

	t.Run("routes", func(t *testing.T) {
		const path = "/a%2Fb?c=d;e"
		for prefix, headers := range map[string][][]string{
			"": {
				{api.HeaderSandboxID, b.SandboxID, api.HeaderSandboxPort, "8080"},
				{"Host", b.host("8080")},
				{"Host", strings.ToUpper(b.host("8081"))},
			},
			"/proxy": {{api.HeaderAgentENVID, b.SandboxID, api.HeaderAgentENVPort, "8080"}},
		} {
			for _, to := range headers {
				text := n.expectVisit(t, 200, prefix+path, append(to, api.HeaderAPIKey, n.process.APIKey())...)
				require.Contains(t, text, "GET "+path+" HTTP/1.1")
				require.NotContains(t, text, n.process.APIKey())
			}
		}
		text := n.expectVisit(t, 200, "/proxy/x", "Host", b.host("8080"), api.HeaderAPIKey, "the guest's own")
		require.Contains(t, text, "GET /proxy/x ")
		require.Contains(t, text, "Host: "+b.host("8080"))
		require.Contains(t, text, "the guest's own")
		code, text := n.request(t, "GET /sandboxes", "", api.HeaderSandboxID, b.SandboxID, api.HeaderSandboxPort, "8080")
		require.Equal(t, 200, code)
		require.Contains(t, text, "GET /sandboxes HTTP/1.1", "the API's port forwards too")
		n.expectVisit(t, 400, "/sandboxes", api.HeaderAPIKey, n.process.APIKey())
		n.expectVisit(t, 400, "/", "Host", "8080-"+b.SandboxID+".elsewhere.test")
		n.expectVisit(t, 403, "/", "Host", b.host("49982"))
		require.Contains(t, n.expectVisit(t, 502, "/", "Host", b.host("8082")), "port is not open")
	})

	t.Run("a connection outlives an unread body", func(t *testing.T) {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(n.process.SandboxURL(), "http://"))
		require.NoError(t, err)
		defer conn.Close()
		replies := bufio.NewReader(conn)
		for range 20 {
			fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: %s\r\nContent-Length: 2\r\n\r\nhi", b.host("8082"))
			resp, err := http.ReadResponse(replies, nil)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
			require.Equal(t, 502, resp.StatusCode)
		}
		require.NotContains(t, n.logs(), "http: panic")
	})

	t.Run("events", func(t *testing.T) {
		resp := n.visit(t, "/events", "Host", b.host("8080"))
		defer resp.Body.Close()
		events := bufio.NewReader(resp.Body)
		first, err := events.ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "data: one\n", first)
		n.expectVisit(t, 200, "/next", "Host", b.host("8080"))
		rest, err := io.ReadAll(events)
		require.NoError(t, err)
		require.Equal(t, "\ndata: two\n\n", string(rest))
	})

	t.Run("WebSocket", func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		conn, _, err := websocket.Dial(ctx, n.process.SandboxURL()+"/ws", &websocket.DialOptions{Host: b.host("8081")}) //nolint:bodyclose // conn owns it
		require.NoError(t, err)
		defer func() { _ = conn.CloseNow() }()
		require.NoError(t, conn.Write(ctx, websocket.MessageText, []byte("hello")))
		_, echo, err := conn.Read(ctx)
		require.NoError(t, err)
		require.Equal(t, "hello", string(echo))
		b.pause()
		_, _, err = conn.Read(ctx)
		require.Error(t, err)
		require.NoError(t, ctx.Err(), "a pause ends the connection")
		n.expectVisit(t, 502, "/", "Host", b.host("8080"))
	})

	t.Run("private", func(t *testing.T) {
		p := n.createWith(t, api.NewSandbox{TemplateID: serving, Timeout: anHour, AutoResume: &api.AutoResume{Enabled: true}, Network: &api.Network{
			AllowPublicTraffic: new(false), ExposeLocalhostPorts: new(false), MaskRequestHost: "app.test:${PORT}", HTTPSPorts: []int64{8443},
		}})
		with := func(b *box, port, token string) []string {
			return []string{"Host", b.host(port), api.HeaderTrafficToken, token}
		}
		token := p.TrafficAccessToken
		n.expectVisit(t, 403, "/", with(p, "8080", "")...)
		text := n.expectVisit(t, 200, "/", with(p, "8443", token)...)
		require.Contains(t, text, "Host: app.test:8443")
		require.NotContains(t, text, token)
		n.expectVisit(t, 502, "/", with(p, "8081", token)...)
		child := p.fork(1)[0]
		n.expectVisit(t, 403, "/", with(child, "8080", token)...)
		n.expectVisit(t, 200, "/", with(child, "8080", child.TrafficAccessToken)...)

		p.pause()
		n.expectVisit(t, 403, "/", with(p, "8080", "wrong")...)
		n.expectVisit(t, 502, "/envs", with(p, "49983", "")...)
		n.expectVisit(t, 502, "/health", with(p, "49983", token)...)
		require.Equal(t, "paused", p.info().State, "neither a stranger nor a health check wakes it")
		n.expectVisit(t, 200, "/", with(p, "8080", token)...)
		p.pause()
		require.Equal(t, "awake", p.run("echo awake"))
	})
}
