package rest

import "aenv/server/api"

// input is what some routes take.
type input struct {
	routes []string
	body   any
	// query names the parameters. One that ends in "..." may be repeated.
	query string
	// hint ends the refusal of a field that only other routes take.
	hint string
}

// inputs are all the fields that the API knows. A route that is not here takes none.
var inputs = []input{
	{routes: []string{"POST /v2/sandboxes", "POST /sandboxes"}, body: api.NewSandbox{}},
	{routes: []string{"POST /sandboxes-cold"}, body: api.NewColdSandbox{}},
	{routes: []string{"GET /v2/sandboxes"}, query: "metadata state... template startedAfter order limit nextToken"},
	{routes: []string{"GET /sandboxes"}, query: "metadata"},
	{routes: []string{"GET /sandboxes/metrics"}, query: "sandbox_ids..."},
	{routes: []string{"POST /v2/sandboxes/{id}/connect", "POST /sandboxes/{id}/connect"}, body: api.Connect{}},
	{routes: []string{"POST /sandboxes/{id}/resume"}, body: resumeBody{}},
	{routes: []string{"POST /sandboxes/{id}/pause"}, body: api.Pause{}},
	{routes: []string{"POST /sandboxes/{id}/timeout"}, body: api.Timeout{}},
	{routes: []string{"POST /sandboxes/{id}/refreshes"}, body: api.Refresh{}},
	{routes: []string{"PUT /sandboxes/{id}/paused-retention"}, body: api.Retention{}},
	{routes: []string{"PUT /sandboxes/{id}/network"}, body: api.UpdateNetwork{}, hint: "; all but allowOut, denyOut and allow_internet_access can be set only when a sandbox is created"},
	{routes: []string{"POST /sandboxes/{id}/fork"}, body: api.VariedFork{}, hint: "; a child has all but its timeout, metadata, envVars and allow_internet_access from its source"},
	{routes: []string{"POST /sandboxes/{id}/snapshots"}, body: api.NewSnapshot{}},
	{routes: []string{"POST /sandboxes/{id}/checkpoints"}, body: api.NewCheckpoint{}},
	{routes: []string{"POST /sandboxes/{id}/rollback"}, body: api.Rollback{}},
	{routes: []string{"GET /sandboxes/{id}/metrics"}, query: "start end"},
	{routes: []string{"GET /v2/sandboxes/{id}/logs"}, query: "cursor limit direction level search"},
	{routes: []string{"GET /sandboxes/{id}/logs"}, query: "start limit direction level search"},
	{routes: []string{"GET /lineage"}, query: "sandboxID"},

	{routes: []string{"GET /snapshots"}, query: "sandboxID name limit nextToken"},
	{routes: []string{"POST /snapshots/{id}/fork"}, body: api.SnapshotFork{}},
	{routes: []string{"GET /snapshots/{id}/files"}, query: "disk path shallow limit nextToken"},
	{routes: []string{"GET /snapshots/{id}/file"}, query: "disk path"},
	{routes: []string{"GET /snapshots/{id}/diff"}, query: "from patch disk path shallow limit nextToken"},

	{routes: []string{"GET /v2/templates"}, query: "limit nextToken"},
	{routes: []string{"GET /templates"}, query: "nextToken"},
	{routes: []string{"GET /templates/{id}/builds", "GET /templates/{id}"}, query: "statuses... tags... limit nextToken"},
	{routes: []string{"PATCH /v2/templates/{id}", "PATCH /templates/{id}"}, body: api.TemplateUpdate{}},
	{routes: []string{"POST /templates/tags"}, body: api.NewTags{}},
	{routes: []string{"DELETE /templates/tags"}, body: api.RemoveTags{}},
	{routes: []string{"POST /v3/templates"}, body: api.NewBuild{}},
	{routes: []string{"POST /v2/templates/{id}/builds/{buildID}"}, body: api.Recipe{}},
	{routes: []string{"GET /templates/{id}/builds/{buildID}/status"}, query: "logsOffset limit level"},
	// A build has one log, which is both of E2B's sources.
	{routes: []string{"GET /templates/{id}/builds/{buildID}/logs"}, query: "cursor limit direction level source"},

	{routes: []string{"GET /overview"}, query: "repository"},
	{routes: []string{"GET /nodes"}, query: "clusterID"},
}
