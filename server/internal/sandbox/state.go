package sandbox

import (
	"cmp"
	"slices"
)

// Phase is where a sandbox is in its life. During a transition it keeps the old one.
type Phase string

// The phases.
const (
	Starting Phase = "starting" // its first machine is not ready yet, so it has no record
	Running  Phase = "running"
	Paused   Phase = "paused"
	Failed   Phase = "failed"  // it has ended through the service's fault, and its checkpoints are kept
	Removed  Phase = "deleted" // it has ended, and only its names in the repository are left to remove
)

// Cause is why a sandbox is paused.
type Cause string

// The causes. Under the last three its owner sees it running.
const (
	Request Cause = "request" // a client asked
	Expiry  Cause = "expiry"  // its timeout passed
	Idle    Cause = "idle"    // it had nothing to do
	Restart Cause = "restart" // its node stopped
	Drain   Cause = "drain"   // it is on its way to another node
)

// State is a phase, and for Paused its cause.
type State struct {
	Phase Phase `json:"state"`
	Cause Cause `json:"cause,omitempty"`
}

var (
	starting, running, failed, removed = State{Phase: Starting}, State{Phase: Running}, State{Phase: Failed}, State{Phase: Removed}

	onRequest, onExpiry           = State{Paused, Request}, State{Paused, Expiry}
	whenIdle, onRestart, draining = State{Paused, Idle}, State{Paused, Restart}, State{Paused, Drain}
)

// successors says what may follow what. A state may also follow itself, as when a setting changes.
var successors = map[State][]State{
	starting:  {running, removed},
	running:   {onRequest, onExpiry, whenIdle, onRestart, draining, failed, removed},
	onRequest: {running, failed, removed},
	onExpiry:  {running, failed, removed},
	whenIdle:  {running, onRequest, onExpiry, failed, removed},
	onRestart: {running, onRequest, onExpiry, failed, removed},
	draining:  {running, onRequest, onExpiry, failed, removed},
	failed:    {removed},
	removed:   {},
}

// Allows reports whether next may follow s.
func (s State) Allows(next State) bool { return s == next || slices.Contains(successors[s], next) }

// Interrupted reports whether the node has paused the sandbox for its own reasons. It is
// resumed as soon as may be, and until then its timeout stands still.
func (s State) Interrupted() bool { return s == onRestart || s == draining }

// Asleep reports whether the sandbox is paused while its owner sees it running.
func (s State) Asleep() bool { return s == whenIdle || s.Interrupted() }

// Ended reports whether it will never run again.
func (s State) Ended() bool { return s == failed || s == removed }

// Shown is the phase that the sandbox has for its owner.
func (s State) Shown() Phase {
	if s.Asleep() {
		return Running
	}
	return s.Phase
}

// String names a paused state by its cause.
func (s State) String() string { return cmp.Or(string(s.Cause), string(s.Phase)) }
