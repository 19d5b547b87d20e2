package rest

import (
	"net/http"

	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/sandbox"
)

func (s *Service) listNodes(r *http.Request) (reply, error) {
	node, err := s.thisNode()
	nodes := []api.Node{node}
	if cluster := r.URL.Query().Get("clusterID"); cluster != "" && cluster != node.ClusterID {
		nodes = nodes[:0]
	}
	return reply{status: http.StatusOK, body: nodes}, err
}

func (s *Service) getNode(r *http.Request) (reply, error) {
	node, err := s.thisNode()
	if err == nil && pathID(r) != node.ID {
		err = fault.New(fault.ErrNotFound, "node %.64q was not found", pathID(r))
	}
	return reply{status: http.StatusOK, body: node}, err
}

func (s *Service) thisNode() (api.Node, error) {
	node, err := s.Node()
	counts, m := s.Sandboxes.Counts(), &node.Metrics
	node.StartingCount, node.CreateSuccesses, node.CreateFails = counts.Starting, counts.Created, counts.Failed
	running, paused := s.Sandboxes.Usage(sandbox.Running), s.Sandboxes.Usage(sandbox.Paused)
	node.SandboxCount, m.AllocatedCPU, m.AllocatedMemoryBytes = running.Count, running.CPUs, int64(running.MemoryMiB)<<20
	node.PausedCount, m.PausedAllocatedCPU, m.PausedAllocatedMemoryBytes = paused.Count, paused.CPUs, int64(paused.MemoryMiB)<<20
	return node, err
}
