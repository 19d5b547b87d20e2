package e2e

import (
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"aenv/blockdev/registry/registrytest"
	"aenv/server/api"
	"aenv/server/launch"
)

// unplug is a script after which nothing reaches the guest, not even its node.
const unplug = `setsid sudo bash -c 'sleep 1; cd /sys/bus/virtio/drivers/virtio_net; echo virtio* >unbind' </dev/null &>/dev/null &`

func TestModulesLoadOnDemand(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).create(t, "base")
	require.Equal(t, "666 666 660 disk\nnone", b.run(`echo $(stat -c %a /dev/fuse /dev/net/tun) $(stat -c '%a %G' /dev/loop0); grep -E '^(loop|overlay|tun) ' /proc/modules || echo none`))
	b.pause()
	b.awaitDurable()
	b.resume()
	require.Equal(t, "on a loop", b.run(`mkdir d m; echo on a loop >d/f; /sbin/mkfs.ext4 -q -d d disk 4M >/dev/null && sudo mount -o loop disk m && cat m/f`))
	child := b.fork(1)[0]
	require.Equal(t, "probe0", child.run(`sudo rm /usr/bin/kmod; sudo ip link add probe0 type dummy && ls /sys/class/net | grep probe0`), "without kmod")

	t.Log("a boot from the disks gets modules of its own")
	again := b.node.create(t, b.diskSnapshot())
	require.Equal(t, "overlay", again.run(`sudo modprobe overlay; grep -ow ^overlay /proc/modules`))
}

func (b *box) diskSnapshot() string {
	b.t.Helper()
	snapshot, err := b.node.Snapshot(b.t.Context(), b.SandboxID, api.NewSnapshot{Memory: new(false)})
	require.NoError(b.t, err)
	return snapshot.SnapshotID
}

func TestAGuestsOwnNetworkSettingsDoNotCutItOff(t *testing.T) {
	t.Parallel()
	b := sharedNode(t).create(t, "base")
	for _, change := range []string{
		"iptables -P INPUT DROP; iptables -P OUTPUT DROP",
		"ip route flush table main; ip address flush dev eth0",
		"ip link set eth0 down; ip link set lo down",
		"ip link delete eth0",
	} {
		require.Equal(t, "done", b.run(`sudo sh -ec '`+change+`' && echo done`))
	}
	b.pause()
	b.resume()
	require.Equal(t, "lo", b.run("ls /sys/class/net"))
}

func TestAnyTemplateTakesALargerDiskAndDrives(t *testing.T) {
	t.Parallel()
	n, data := sharedNode(t), registrytest.New(t).Host+"/data:v1"
	pushSlimImage(t, data, v1.Config{}, map[string]string{"file": "in the drive"})
	request := api.NewSandbox{TemplateID: "base", Timeout: anHour, CPUCount: new(int64(1)), MemoryMB: new(int64(256)), DiskSizeMB: new(int64(100 << 10))}
	for _, id := range []string{"a", "b", "c", "d", "e"} {
		request.AttachedDrives = append(request.AttachedDrives, api.Drive{DriveID: id, Source: api.DriveSource{Image: data}})
	}
	b := n.createWith(t, request)
	require.EqualValues(t, 100<<10, b.info().DiskSizeMB)
	// New directories spread over the whole disk.
	require.Equal(t, "99G in the drive", b.run(`for i in {1..20}; do sudo mkdir /top$i; echo $i | sudo tee /top$i/f >/dev/null; done
		fallocate -l 15G big; rm big; sudo modprobe overlay; echo $(df -h --output=size / | tail -1) $(cat /mnt/e/file)`))

	request = api.NewSandbox{TemplateID: b.diskSnapshot(), Timeout: anHour, DiskSizeMB: new(int64(200 << 10))}
	larger := n.createWith(t, request)
	require.Equal(t, "197G 20 in the drive", larger.run(`echo $(df -h --output=size / | tail -1) $(cat /top20/f /mnt/a/file)`))
	require.Equal(t, "20\n", n.aenvRepo(t, "cat", larger.diskSnapshot(), "/top20/f"))

	for cause, change := range map[string]func(*api.NewSandbox){
		"a disk only grows":  func(r *api.NewSandbox) { r.DiskSizeMB = new(int64(1024)) },
		"a captured machine": func(r *api.NewSandbox) { r.TemplateID = b.snapshot("") },
		"has 5 already": func(r *api.NewSandbox) {
			r.AttachedDrives = []api.Drive{{DriveID: "f", Source: api.DriveSource{Image: data}}}
		},
		"has no ENTRYPOINT":      func(r *api.NewSandbox) { r.Init = api.InitEntrypoint },
		"image has no systemd":   func(r *api.NewSandbox) { r.Init = api.InitSystemd },
		"entrypoint or systemd,": func(r *api.NewSandbox) { r.Metadata = map[string]string{api.MetadataInit: "runit"} },
	} {
		bad := request
		change(&bad)
		_, err := n.Create(t.Context(), bad)
		require.ErrorContains(t, err, cause)
		require.Equal(t, http.StatusBadRequest, status(err), cause)
	}
}

func TestAnImageRunsAsInAContainer(t *testing.T) {
	t.Parallel()
	n, image := sharedNode(t), registrytest.New(t).Host+"/service:v1"
	pushSlimImage(t, image, v1.Config{Entrypoint: []string{"sh", "-c"}, Cmd: []string{"echo $WHO >>/started; exec sleep 1d"}}, map[string]string{"run/svc/seed": "from the image"})
	request := api.NewSandbox{TemplateID: image, Timeout: anHour, CPUCount: new(int64(1)), MemoryMB: new(int64(256)), EnvVars: map[string]string{"WHO": "me"}}
	require.Equal(t, "from the image sandbox\noverlay\nnot started", n.createWith(t, request).run(`echo $(cat /run/svc/seed) $(sh -c 'echo $HOSTNAME')
		[ -s /etc/mtab -o -L /etc/mtab ] && $(cat /proc/sys/kernel/modprobe) overlay && [ -e /sys/module/overlay ] && echo overlay; [ -e /started ] || echo not started`))

	request.Init = api.InitEntrypoint
	b := n.createWith(t, request)
	lines := func(count string) string {
		return `until [ -e /started ] && mapfile all </started && [ ${#all[@]} -ge ` + count + ` ]; do sleep 0.1; done; echo $(cat /started)`
	}
	require.Equal(t, "me", b.run(lines("1")))
	require.Equal(t, "me", b.fork(1)[0].run("sleep 1; "+lines("1")), "a fork has it running already")
	require.NoError(t, n.PauseWith(t.Context(), b.SandboxID, api.Pause{Memory: new(false)}))
	b.resume()
	require.Equal(t, "me me", b.run(lines("2")))
}

func TestAKernelWithoutVethLeavesTheCardInPlace(t *testing.T) {
	t.Parallel()
	n, kernel := newNode(t, noPools), filepath.Join(t.TempDir(), "kernel")
	n.stop(t)
	out, err := exec.Command("sh", "-ec", `cp -a "$0" "$1"; find "$1" -name 'veth.ko*' -print -delete`, filepath.Join(assets, "kernel")+"/.", kernel).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NotEmpty(t, out)
	require.NoError(t, launch.Setup(n.options, kernel, ""))
	n.start(t)
	image := registrytest.New(t).Host + "/slim:v1"
	pushSlimImage(t, image, v1.Config{}, nil)
	b := n.createWith(t, api.NewSandbox{TemplateID: image, Timeout: anHour, CPUCount: new(int64(1)), MemoryMB: new(int64(256))})
	b.pause()
	b.resume()
	require.Equal(t, "the card", b.run(`[ -e /sys/class/net/eth0/device/driver ] && echo the card`))
}
