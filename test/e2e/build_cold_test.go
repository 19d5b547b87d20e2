package e2e

import (
	"net/http"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"aenv/blockdev/registry/registrytest"
	"aenv/server/api"
)

func TestColdStartsShareABootAndABuildKeepsTheirDrives(t *testing.T) {
	t.Parallel()
	n, reg := sharedNode(t), registrytest.New(t)
	root, data := reg.Host+"/root:v1", reg.Host+"/data:v1"
	pushSlimImage(t, root, v1.Config{Env: []string{"A=1"}}, nil)
	pushSlimImage(t, data, v1.Config{}, map[string]string{"set/file": "in the drive"})
	request := api.NewColdSandbox{
		NewSandbox: api.NewSandbox{CPUCount: new(int64(1)), MemoryMB: new(int64(256)), Timeout: anHour}, Image: root,
		AttachedDrives: []api.Drive{
			{DriveID: "fixed", Source: api.DriveSource{Image: data}, SubPath: "set"},
			{DriveID: "scratch", Source: api.DriveSource{Image: root}, MountPath: "/scratch", ReadOnly: new(false)},
		},
	}
	var boxes [2]*box
	var starts errgroup.Group
	for i := range boxes {
		starts.Go(func() error {
			sandbox, err := n.CreateCold(t.Context(), request)
			boxes[i] = n.own(t, sandbox)
			return err
		})
	}
	require.NoError(t, starts.Wait())
	require.Equal(t, 1, strings.Count(n.logs(), `first use" template=`+root))
	require.Equal(t, "root 1 in the drive\nread-only\nno account", boxes[0].run(`echo $(id -un) $A $(cat /mnt/fixed/file); echo kept >/scratch/note
		(: >/mnt/fixed/new) || echo read-only; id user || echo no account`))
	require.Equal(t, "apart", boxes[1].run("[ -e /scratch/note ] || echo apart"))

	recipe := api.Recipe{FromTemplate: boxes[0].snapshot(""), ReadyCmd: "cat /mnt/fixed/file /scratch/note"}
	n.startBuild(t, "with-drives", recipe).succeeds()
	require.Equal(t, "kept", n.create(t, "with-drives").run("cat /scratch/note"))

	request.AttachedDrives[1].Source.Image = reg.Host + "/absent"
	_, err := n.CreateCold(t.Context(), request)
	require.Equal(t, http.StatusBadRequest, status(err))
	require.ErrorContains(t, err, "drive scratch: cannot pull image")
}
