package api

import "time"

// SnapshotFork asks for Count sandboxes from one snapshot. TemplateID must be empty, or that snapshot.
type SnapshotFork struct {
	NewSandbox
	Count *int64 `json:"count,omitempty"`
	// Children, unless empty, has one entry for each, which is laid over NewSandbox. Count may then be absent.
	Children []Variation `json:"children,omitempty"`
}

// NewCheckpoint asks for a checkpoint.
type NewCheckpoint struct {
	Name string `json:"name,omitempty"` // any text
	// Flush has the guest write its files out first, which only a reader of its disk needs.
	Flush bool `json:"flush,omitempty"`
}

// Checkpoint is a state that a sandbox can go back to, for as long as it lives.
type Checkpoint struct {
	CheckpointID int    `json:"checkpointID"` // counts from 1, and is never used again
	Name         string `json:"name,omitempty"`
	// ParentID is the checkpoint that the sandbox had last taken or gone back to.
	ParentID   int       `json:"parentID,omitempty"`
	CreatedAt  time.Time `json:"createdAt"`
	Durability string    `json:"durability"`
	Flushed    bool      `json:"flushed"`
	// SnapshotID names it to the routes that read files.
	SnapshotID string `json:"snapshotID"`
}

// Rollback asks that a sandbox go back to a checkpoint. Timeout is for one that is paused.
type Rollback struct {
	CheckpointID *int64 `json:"checkpointID"`
	Timeout      *int64 `json:"timeout,omitempty"`
}

// Origin says where a sandbox came from.
type Origin struct {
	// Template is what it was created from, or its first ancestor was.
	Template string `json:"template"`
	// SandboxID is the sandbox that it was forked from, at CheckpointID if that is set.
	// With Snapshot, it was created from Template, which is a snapshot of that sandbox.
	SandboxID    string `json:"sandboxID,omitempty"`
	CheckpointID int    `json:"checkpointID,omitempty"`
	Snapshot     bool   `json:"snapshot,omitempty"`
}

// The values of LineageNode.Kind.
const (
	TemplateNode   = "template"
	SnapshotNode   = "snapshot"
	SandboxNode    = "sandbox"
	CheckpointNode = "checkpoint"
)

// Idle is the LineageNode.State of a sandbox that its idle policy has paused.
const Idle = "idle"

// Unknown is that of an ancestor which no node remembers.
const Unknown = "unknown"

// LineageNode is one node of the lineage. In a list, each is followed by its descendants.
type LineageNode struct {
	ID     string `json:"id"` // a sandbox's is its own, and a checkpoint's is SANDBOX/NUMBER
	Parent string `json:"parent,omitempty"`
	Kind   string `json:"kind"`
	Name   string `json:"name"`
	// State is a sandbox's: "running", Idle, "paused", or the reason of its Ending.
	State string    `json:"state,omitempty"`
	Time  time.Time `json:"time,omitzero"`
	// Head marks the checkpoint that its sandbox has last taken or gone back to.
	Head bool `json:"head,omitempty"`
}
