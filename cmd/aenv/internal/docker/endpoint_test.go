package docker

import (
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/stretchr/testify/require"

	"aenv/server/api"
)

func TestAContainersLife(t *testing.T) {
	u := newUser(t)
	u.expect(`POST /containers/create {"Image":"other"}`, "404 .*No such image")
	u.expect(`POST /containers/create?name=one&platform=linux/x86_64 {"Image":"app","Labels":{"job":"7"},"HostConfig":{"Memory":1,"NanoCpus":1500000000,"NetworkMode":"none"}}`, "201")
	asked := u.node.sandboxes["s1"]
	require.Equal(t, []any{int64(128), int64(2), false, map[string]string{"job": "7", metadataName: "one"}}, []any{*asked.MemoryMB, *asked.CPUCount, *asked.AllowInternetAccess, asked.Metadata})
	u.expect(`POST /containers/create?name=one {"Image":"app"}`, "409 .*Conflict")
	u.expect("GET /containers/json", `200 \[\]`)
	exit := u.open("POST /containers/one/wait?condition=next-exit")
	for _, step := range [][2]string{
		{"POST /containers/one/kill", "409"}, {"POST /containers/one/stop", "304"}, {"POST /containers/one/start", "204"}, {"POST /containers/one/start", "304"},
		{"GET /containers/one/json", `200 .*"Running":true.*"Pid":0,`}, {"DELETE /containers/one", "409"},
		{`GET /containers/json?filters={"name":["^o.e$"],"label":["job=7"]}`, `200 .*"/one"`}, {`GET /containers/json?filters={"label":{"job=8":true}}`, `200 \[\]`},
		{`GET /containers/json?filters={"health":["x"]}`, "400 .*invalid filter"},
		{"POST /containers/one/pause", "204"}, {`POST /containers/one/exec {"Cmd":["0"]}`, "409 .*paused"}, {"POST /containers/one/stop", "204"},
		{"POST /containers/one/unpause", "409"}, {"POST /containers/one/restart", "204"}, {"POST /containers/one/kill?signal=NOPE", "400"},
	} {
		if u.expect(step[0], step[1]); step == [2]string{"POST /containers/one/stop", "204"} {
			require.Contains(t, exit(), `"StatusCode":143`)
		}
	}
	u.expect("POST /containers/one/kill", "204")
	u.expect("POST /containers/one/wait", `200 .*"StatusCode":137`)
	u.expect("GET /containers/one/logs?stdout=True", "200 (\x01\x00{6}\x03up\n){2}$")
	u.expect("GET /containers/one/logs?stdout=1&tail=1&timestamps=1", "200 \x01\x00{6}.20[^Z]*Z up\n$")
	u.expect("DELETE /containers/one", "204")
	u.expect("GET /containers/one/json", "404")
	require.Empty(t, u.node.sandboxes)
	left, err := os.ReadDir(u.options.Dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestAContainerThatRemovesItself(t *testing.T) {
	u := newUser(t)
	for cmd, want := range map[string][2]string{`["3","said"]`: {"204", "3"}, `["absent"]`: {"400 .*executable file not found", "127"}} {
		u.expect(`POST /containers/create?name=one {"Image":"app","Tty":true,"Cmd":`+cmd+`,"HostConfig":{"AutoRemove":true}}`, "201")
		output, removed := u.open("POST /containers/one/attach?stream=1&stdout=1"), u.open("POST /containers/one/wait?condition=removed")
		u.expect("POST /containers/one/start", want[0])
		require.Contains(t, removed(), `"StatusCode":`+want[1]+"}")
		require.Equal(t, want[1] == "3", output() == "200 said\n")
	}
	require.Empty(t, u.node.sandboxes)
}

func TestAnExecOutlastsItsConnectionToTheNode(t *testing.T) {
	u := newUser(t)
	u.run("one", "")
	for cmd, want := range map[string][2]string{`["5","a"]`: {"a\n", "5"}, `["absent"]`: {"not found", "127"}} {
		exec := u.exec("one", cmd)
		u.expect("POST "+exec+"/start", "200 \x01.*"+want[0])
		u.expect("GET "+exec+"/json", `200 .*"Running":false,"ExitCode":`+want[1])
		u.expect("POST "+exec+"/start", "409")
	}
	exec := u.exec("one", `["hold","once"]`)
	output := u.open("POST " + exec + "/start")
	u.expect("GET "+exec+"/json", `200 .*"Running":true.*"Pid":3`)
	u.node.CloseClientConnections()
	u.node.locked(u.node.processes[3].end)
	require.Equal(t, "200 \x01\x00\x00\x00\x00\x00\x00\x05once\n", output())

	u.node.locked(func() { clear(u.node.sandboxes) })
	u.node.CloseClientConnections()
	u.expect("POST /containers/one/wait", `200 .*the service's fault \(vmm_died\).*"StatusCode":137`)
}

func TestContainersOutlastTheEndpoint(t *testing.T) {
	u := newUser(t)
	u.run("one", `,"HostConfig":{"PortBindings":{"80/tcp":[{}]}}`)
	u.await("GET /containers/one/logs?stdout=1", "up")
	before := u.expect("GET /containers/one/json", `200 .*"80/tcp":\[\{"HostIp":"127.0.0.1","HostPort":"\d+"`)
	_, err := Listen(t.Context(), u.options)
	require.ErrorContains(t, err, "another endpoint")
	info, err := os.Stat(u.options.Socket)
	require.NoError(t, err)
	require.Equal(t, fs.ModeSocket|0o600, info.Mode())

	u.stop()
	require.NoError(t, os.WriteFile(u.options.Dir+"/damaged.json", []byte("{"), 0o600))
	u.serve()
	require.Equal(t, before, u.expect("GET /containers/one/json", "200"))
	u.expect("POST /containers/one/stop", "204")
	u.expect("GET /containers/one/logs?stdout=1", "200 \x01\x00{6}\x03up\n$")
}

func TestAnAbandonedContainerGoes(t *testing.T) {
	u := newUser(t, func(o *Options) { o.Keep = time.Second })
	u.run("followed", "")
	logs := u.open("GET /containers/followed/logs?stdout=1&follow=1")
	u.run("left", "")
	for deadline := time.Now().Add(time.Minute); strings.Contains(u.expect("GET /containers/json", `200 .*"/followed"`), "/left"); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline))
	}
	u.expect("DELETE /containers/followed?force=1", "204")
	require.Contains(t, logs(), "up")
}

func TestOneEndpointHoldsAThousandContainers(t *testing.T) {
	const count = 1000
	u := newUser(t)
	for i := range count {
		u.run(fmt.Sprint("c", i), "")
	}
	u.node.locked(func() { require.Equal(t, count, u.node.active, "following a container keeps it from no pause") })
	u.stop()
	u.serve()
	require.Equal(t, count, strings.Count(u.expect("GET /containers/json", "200"), `"State":"running"`))
	for i := range count {
		u.expect("POST "+u.exec(fmt.Sprint("c", i), `["0","ok"]`)+"/start", "200 .*ok")
		u.expect(fmt.Sprint("DELETE /containers/c", i, "?force=1"), "204")
	}
	require.Empty(t, u.node.sandboxes)
}

func TestWhatHasNoEffectIsRefused(t *testing.T) {
	u := newUser(t)
	for setting, cause := range map[string]string{
		`"Binds":["/a:/b"]`: "cannot see the client's files", `"Devices":[{"PathOnHost":"/dev/kvm"}]`: "client's devices", `"Tmpfs":{"/t":""}`: "Tmpfs is not",
		`"ReadonlyRootfs":true`: "ReadonlyRootfs is not", `"NetworkMode":"host"`: "share no network", `"CapDrop":["ALL"]`: "for root", `"PidsLimit":9`: "PidsLimit",
		`"RestartPolicy":{"Name":"always"}`: "RestartPolicy", `"PortBindings":{"53/udp":[{}]}`: "only TCP", `"ExtraHosts":["h:host-gateway"]`: "needs an IP",
		`"Ulimits":[{"Name":"stack"}]`: "Ulimits", `"ShmSize":2000000000`: "half", `"SecurityOpt":["no-new-privileges"]`: "SecurityOpt", `"Memory":"x"`: "body",
	} {
		u.expect(`POST /containers/create {"Image":"app","HostConfig":{`+setting+"}}", "400 .*"+cause)
	}
	u.expect(`POST /containers/create?platform=linux/arm64 {"Image":"app"}`, "400 .*not the node's")
	u.expect(`POST /containers/create?name=a/b {"Image":"app"}`, "400 .*Invalid container name")
	u.expect("POST /build?squash=1", "400 .*squash")
	u.expect("POST /grpc", "501 .*DOCKER_BUILDKIT=0")
	require.Empty(t, u.node.sandboxes)
	u.run("taken", `,"User":"app","NetworkingConfig":{"EndpointsConfig":{"default":{"Links":null}}},"HostConfig":{"Binds":[],"MemorySwappiness":-1,"CapDrop":["SYS_PTRACE"],`+
		`"CapAdd":["SYS_ADMIN"],"Init":true,"RestartPolicy":{"Name":"no"},"Ulimits":[{"Name":"nofile","Soft":65536,"Hard":65536}]}`)
}

func TestACommandComesFromTheImageAsInDocker(t *testing.T) {
	image := api.Image{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}, Env: []string{"A=1", "B=2"}}
	for want, config := range map[string]container.Config{
		"entry cmd": {}, "entry own": {Cmd: []string{"own"}}, "other": {Entrypoint: []string{"other"}}, "own": {Entrypoint: []string{""}, Cmd: []string{"own"}},
	} {
		config.Env = []string{"A=3", "BARE"}
		inherit(&config, image)
		require.Equal(t, []any{want, []string{"B=2", "A=3"}}, []any{strings.Join(state{Config: config}.argv(), " "), config.Env})
	}
}
