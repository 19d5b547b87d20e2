package rest

import (
	"math"
	"net/http"
	"strconv"

	"github.com/gorilla/mux"

	"aenv/server/api"
	"aenv/server/internal/sandbox"
)

const maxCheckpointName = 256 // bytes

func (c *checker) checkpointID(value *int64) int {
	return int(c.number("checkpointID", value, 0, 1, math.MaxInt32))
}

func (s *Service) checkpoint(r *http.Request) (reply, error) {
	body, err := decode[api.NewCheckpoint](r)
	if err != nil {
		return reply{}, err
	} else if len(body.Name) > maxCheckpointName {
		return reply{}, invalid("name has %d bytes, and the limit is %d", len(body.Name), maxCheckpointName)
	}
	c, err := s.Sandboxes.Checkpoint(r.Context(), pathID(r), body.Name, body.Flush)
	return reply{status: http.StatusCreated, body: checkpointOf(pathID(r), c), timing: s.Sandboxes.Timing(pathID(r))}, err
}

func checkpointOf(sandboxID string, c sandbox.Checkpoint) api.Checkpoint {
	out := api.Checkpoint{
		CheckpointID: c.ID, Name: c.Name, ParentID: c.Parent, CreatedAt: c.Time, Flushed: c.Flushed,
		Durability: api.Durable, SnapshotID: sandbox.CheckpointName(sandboxID, c.ID),
	}
	if c.Capture != "" {
		out.Durability = api.Local
	}
	return out
}

func (s *Service) listCheckpoints(r *http.Request) (reply, error) {
	checkpoints, err := s.Sandboxes.Checkpoints(pathID(r))
	all := make([]api.Checkpoint, len(checkpoints))
	for i, c := range checkpoints {
		all[i] = checkpointOf(pathID(r), c)
	}
	return reply{status: http.StatusOK, body: all}, err
}

func (s *Service) deleteCheckpoint(r *http.Request) (reply, error) {
	text := mux.Vars(r)["checkpoint"]
	number, err := strconv.Atoi(text)
	if err != nil {
		return reply{}, invalid("a checkpoint's ID is a number, not %.40q", text)
	}
	return noContent, s.Sandboxes.DeleteCheckpoint(r.Context(), pathID(r), number)
}

func (s *Service) rollback(r *http.Request) (reply, error) {
	body, err := decode[api.Rollback](r)
	c := checker{err}
	if body.CheckpointID == nil {
		c.fail(invalid("checkpointID is required"))
	}
	checkpoint, timeout := c.checkpointID(body.CheckpointID), c.timeout(body.Timeout, defaultTimeout)
	if c.err != nil {
		return reply{}, c.err
	}
	record, err := s.Sandboxes.Rollback(r.Context(), pathID(r), checkpoint, timeout)
	return reply{status: http.StatusOK, body: s.access(record), timing: s.Sandboxes.Timing(pathID(r))}, err
}

func (s *Service) lineage(r *http.Request) (reply, error) {
	nodes, err := s.Sandboxes.Lineage(r.URL.Query().Get("sandboxID"))
	return reply{status: http.StatusOK, body: nodes}, err
}
