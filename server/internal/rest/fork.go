package rest

import (
	"cmp"
	"fmt"
	"net/http"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

func (c *checker) forkOptions(body api.VariedFork) sandbox.ForkOptions {
	return sandbox.ForkOptions{
		Children: c.children(body.Count, body.Variation, body.Children), Timeout: c.timeout(body.Timeout, defaultTimeout), Checkpoint: c.checkpointID(body.CheckpointID),
	}
}

func (c *call) fork(body api.VariedFork) (reply, error) {
	options := c.forkOptions(body)
	if c.err != nil {
		return reply{}, c.err
	}
	children, err := c.Sandboxes.Fork(c.ctx, c.id, options)
	return reply{status: http.StatusCreated, body: c.forkResults(children), timing: c.Sandboxes.Timing(c.id)}, err
}

func (c *call) forkSnapshot(body api.SnapshotFork) (reply, error) {
	if body.TemplateID != "" && body.TemplateID != c.id {
		c.fail(invalid("templateID would have no effect here: the path names the snapshot"))
	}
	body.TemplateID = c.id
	spec, each := c.spec(body.NewSandbox, true), c.children(body.Count, api.Variation{}, body.Children)
	if c.err != nil {
		return reply{}, c.err
	}
	spec.Stored = true
	children, err := c.Sandboxes.CreateMany(c.ctx, spec, each)
	return reply{status: http.StatusCreated, body: c.forkResults(children)}, err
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
			Metadata: sandbox.Overlay(common.Metadata, v.Metadata), Env: sandbox.Overlay(common.EnvVars, v.EnvVars),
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

func (c *call) forkResults(children []sandbox.Child) []api.ForkResult {
	results := make([]api.ForkResult, len(children))
	for i, child := range children {
		if child.Err != nil {
			results[i].Error = Describe(c.Log, c.request, child.Err)
		} else {
			results[i].Sandbox = new(c.access(child.Record))
		}
	}
	return results
}
