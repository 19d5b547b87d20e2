package server

import (
	"cmp"
	"runtime/debug"

	"github.com/google/uuid"

	"aenv/server/api"
	"aenv/server/internal/hostinfo"
)

// describer returns what /nodes calls to describe the node, but for its sandboxes.
func (n *node) describer(h home, id string) func() (api.Node, error) {
	fixed := api.Node{
		ID: id, ServiceInstanceID: uuid.NewString(), ClusterID: uuid.NewSHA1(uuid.Nil, []byte(n.repo.ID())).String(),
		Status: "ready", Runtime: n.host.Runtime.Identity().Runtime, CachedBuilds: []string{},
	}
	fixed.Version, fixed.Commit = Version()
	meter := &hostinfo.Meter{Dirs: []string{h.dir, h.path("staging"), h.path("cache"), h.Repo}}
	return func() (node api.Node, err error) {
		node = fixed
		if node.Capacity = n.capacity(); n.member != nil {
			if node.Address = n.member.self.Address; n.member.draining.Load() {
				node.Status = "draining"
			}
		}
		node.MachineInfo, node.Metrics, err = meter.Read()
		return node, err
	}
}

// These may be set by the linker.
var builtRelease, builtCommit string

// Version names this build.
func Version() (release, commit string) {
	release, commit = builtRelease, builtCommit
	if info, ok := debug.ReadBuildInfo(); ok {
		release = cmp.Or(release, info.Main.Version)
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				commit = setting.Value
			}
		}
	}
	return cmp.Or(release, "unknown"), cmp.Or(commit, "unknown")
}
