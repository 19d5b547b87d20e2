package api

import "time"

// Headers that a cluster adds.
const (
	// HeaderRefusal marks an error of the service's own, as against an answer of a guest.
	HeaderRefusal = "Aenv-Refusal"
	// HeaderUnreachable names each node whose part a merged list lacks.
	HeaderUnreachable = "Aenv-Unreachable-Node"
)

// Recovery says that a sandbox's node was lost, and that it has gone on from its last
// periodic checkpoint. What it had done since is undone.
type Recovery struct {
	LostNode    string    `json:"lostNode"`
	SavedAt     time.Time `json:"savedAt"`
	RecoveredAt time.Time `json:"recoveredAt"`
}

// Drain is the outcome of draining a node.
type Drain struct {
	Moved  int      `json:"moved"`
	Stayed []Stayed `json:"stayed"`
}

// Stayed is a sandbox that could not be moved, and why.
type Stayed struct {
	SandboxID string `json:"sandboxID"`
	Message   string `json:"message"`
}
