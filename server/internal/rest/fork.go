package rest

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

func forkOptions(r *http.Request) (sandbox.ForkOptions, error) {
	body, err := decode[api.VariedFork](r)
	c := checker{err}
	options := sandbox.ForkOptions{
		Children: c.children(body.Count, body.Variation, body.Children), Timeout: c.timeout(body.Timeout, defaultTimeout), Checkpoint: c.checkpointID(body.CheckpointID),
	}
	return options, c.err
}

func (s *Service) fork(r *http.Request) (reply, error) {
	options, err := forkOptions(r)
	if err != nil {
		return reply{}, err
	}
	children, err := s.Sandboxes.Fork(r.Context(), pathID(r), options)
	return reply{status: http.StatusCreated, body: s.forkResults(r, children), timing: s.Sandboxes.Timing(pathID(r))}, err
}

func (s *Service) forkSnapshot(r *http.Request) (reply, error) {
	body, err := decode[api.SnapshotFork](r)
	c := checker{err}
	if body.TemplateID != "" && body.TemplateID != pathID(r) {
		c.fail(invalid("templateID would have no effect here: the path names the snapshot"))
	}
	body.TemplateID = pathID(r)
	spec, each := c.spec(r, body.NewSandbox, true), c.children(body.Count, api.Variation{}, body.Children)
	if c.err != nil {
		return reply{}, c.err
	}
	spec.Stored = true
	children, err := s.Sandboxes.CreateMany(r.Context(), spec, each)
	return reply{status: http.StatusCreated, body: s.forkResults(r, children)}, err
}

// children lays each child's own values, if there are any, over the common ones.
func (c *checker) children(count *int64, common api.Variation, own []api.Variation) []sandbox.Variation {
	n := int(c.number("count", count, int64(max(1, len(own))), 1, MaxFork))
	if len(own) > MaxFork {
		c.fail(invalid("children takes at most %d entries, not %d", MaxFork, len(own)))
	} else if len(own) > 0 && len(own) != n {
		c.fail(invalid("children must have one entry for each child: it has %d, and count is %d", len(own), n))
	}
	if c.variation("", common); c.err != nil {
		return nil
	}
	each := make([]sandbox.Variation, n)
	for i := range each {
		var v api.Variation
		if len(own) > 0 {
			v = own[i]
		}
		c.variation(fmt.Sprintf("children[%d].", i), v)
		each[i] = sandbox.Variation{
			Metadata: overlay(common.Metadata, v.Metadata), Env: overlay(common.EnvVars, v.EnvVars),
			Internet: cmp.Or(v.AllowInternetAccess, common.AllowInternetAccess),
		}
	}
	return each
}

func (c *checker) variation(prefix string, v api.Variation) {
	c.env(prefix+"envVars", v.EnvVars)
	if _, ok := v.Metadata[api.MetadataIdlePause]; ok {
		c.fail(invalid("%smetadata %s would have no effect here: a child has its source's idle policy", prefix, api.MetadataIdlePause))
	}
}

func overlay(below, above map[string]string) map[string]string {
	if len(above) == 0 {
		return below
	}
	both := map[string]string{}
	maps.Copy(both, below)
	maps.Copy(both, above)
	return both
}

func (s *Service) forkResults(r *http.Request, children []sandbox.Child) []api.ForkResult {
	results := make([]api.ForkResult, len(children))
	for i, child := range children {
		if child.Err != nil {
			results[i].Error = s.describe(r, child.Err)
		} else {
			results[i].Sandbox = new(s.access(child.Record))
		}
	}
	return results
}
