// Package scheduler places sandboxes, and moves those of lost nodes. It keeps no
// state that matters, so any number may run.
package scheduler

import (
	"context"
	"encoding/json"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"aenv/internal/cluster"
	"aenv/internal/wait"
)

const (
	maxWish = 1 << 20
	// So many orphans are moved at once, and those that no node takes are tried again after rescuePause.
	rescuers    = 32
	rescuePause = 500 * time.Millisecond
)

// Handler answers wishes, with null if no node is left.
func Handler(placer *cluster.Placer) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST "+cluster.PlacePath, func(w http.ResponseWriter, r *http.Request) {
		var wish cluster.Wish
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxWish)).Decode(&wish); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		var chosen *cluster.Member
		if n := placer.Place(wish); n != nil {
			chosen = &cluster.Member{ID: n.ID, Address: n.Address, Identity: n.Identity}
		}
		_ = json.NewEncoder(w).Encode(chosen) // fails only if the client has left
	})
	return mux
}

// Rescue gives the durable sandboxes of nodes without a lease to others, until ctx ends.
func Rescue(ctx context.Context, view *cluster.View, caller *cluster.Caller, log *slog.Logger) {
	for pauses := wait.Doubling(rescuePause, 10*time.Second); wait.For(ctx, pauses.NextBackOff()); {
		orphans := view.Orphans()
		rand.Shuffle(len(orphans), func(i, j int) { orphans[i], orphans[j] = orphans[j], orphans[i] }) // so that replicas seldom meet
		var moves errgroup.Group
		moves.SetLimit(rescuers)
		for _, id := range orphans {
			moves.Go(func() error {
				claim := view.Owner(id)
				if claim.Offer == nil || view.Node(claim.Node) != nil {
					return nil
				}
				to, err := caller.Move(ctx, id, claim)
				if err == nil {
					log.Info("moved a sandbox of a lost node", "sandbox", id, "from", claim.Node, "to", to.ID)
				}
				return err
			})
		}
		if err := moves.Wait(); err != nil && ctx.Err() == nil {
			log.Warn("cannot yet move all sandboxes of lost nodes", "error", err)
		} else {
			pauses.Reset()
		}
	}
}
