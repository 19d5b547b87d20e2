package rest

import (
	"context"
	"net/http"
	"net/url"

	"github.com/gorilla/mux"

	"aenv/internal/cluster"
	"aenv/server/api"
	"aenv/server/internal/fault"
	"aenv/server/internal/sandbox"
)

// ClusterService is what a node of a cluster adds.
type ClusterService struct {
	// Drain keeps new sandboxes away, and moves the present ones. Undrain lets new ones come again.
	Drain   func(context.Context) api.Drain
	Undrain func()
	Peers   sandbox.Peers
	// Signer finds the sandbox of a signed URL. It is set only on the cluster's port, which alone serves members.
	Signer func(method string, query url.Values) (id string, ok bool)
}

// Spawn asks for children of a sandbox that is on another node.
type Spawn struct {
	Seed sandbox.Seed `json:"seed"`
	// Count is how many there are, unless Children has an entry for each. A node that
	// does not know Children thus starts none, rather than some without their restrictions.
	Count    int             `json:"count"`
	Common   api.Variation   `json:"common,omitzero"`
	Children []api.Variation `json:"children,omitempty"`
	Domain   string          `json:"domain"`
}

func (s *Service) addClusterRoutes(router *mux.Router) {
	s.add(router, []endpoint{{"POST", "/nodes/{id}/drain", s.drain}, {"DELETE", "/nodes/{id}/drain", s.drain}})
	if s.Cluster.Signer == nil {
		return
	}
	s.add(router, []endpoint{
		{"POST", cluster.AdoptPath + "{id}", s.adopt},
		{"POST", cluster.CheckPath + "{id}", func(r *http.Request) (reply, error) { return noContent, s.Sandboxes.Check(r.Context(), pathID(r)) }},
		{"POST", cluster.SeedPath + "{id}", s.seed},
		{"POST", cluster.SpawnPath, s.spawn},
		{"GET", cluster.SignPath + "/{id}", func(r *http.Request) (reply, error) {
			id, _ := s.Cluster.Signer(pathID(r), r.URL.Query())
			return found(id), nil
		}},
	})
}

func (s *Service) drain(r *http.Request) (reply, error) {
	if _, err := s.getNode(r); err != nil {
		return reply{}, err
	} else if s.Cluster.Drain == nil {
		return reply{}, fault.New(fault.ErrConflict, "this node belongs to no cluster")
	} else if r.Method == http.MethodDelete {
		s.Cluster.Undrain()
		return noContent, nil
	}
	return found(s.Cluster.Drain(r.Context())), nil
}

func (s *Service) adopt(r *http.Request) (reply, error) {
	epoch, err := decode[int](r)
	if err != nil {
		return reply{}, err
	}
	return noContent, s.Sandboxes.Adopt(r.Context(), s.Cluster.Peers, pathID(r), epoch)
}

func (s *Service) seed(r *http.Request) (reply, error) {
	options, err := forkOptions(r)
	if err != nil {
		return reply{}, err
	}
	seed, err := s.Sandboxes.Seed(r.Context(), pathID(r), options)
	return found(seed), err
}

func (s *Service) spawn(r *http.Request) (reply, error) {
	in, err := decode[Spawn](r)
	c := checker{err}
	each := c.children(new(int64(max(in.Count, len(in.Children)))), in.Common, in.Children)
	if c.err != nil {
		return reply{}, c.err
	}
	children, err := s.Sandboxes.Spawn(r.Context(), in.Seed, each)
	results := s.forkResults(r, children)
	for _, result := range results {
		if result.Sandbox != nil {
			result.Sandbox.Domain = in.Domain
		}
	}
	return found(results), err
}
