package rest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"

	"aenv/server/api"
	"aenv/server/internal/replay"
)

var idempotencyKey = regexp.MustCompile(`^[!-~]{1,255}$`)

// stored is a reply as a repeat gets it.
type stored struct {
	Status    int             `json:"status"`
	Body      json.RawMessage `json:"body,omitempty"`
	SandboxID string          `json:"sandboxID,omitempty"`
}

// once serves a POST at most once for each Idempotency-Key. Such a request goes
// on when its client leaves, since the client will come back for the reply.
func (s *Service) once(r *http.Request, serve route) (reply, error) {
	key := r.Header.Get(api.HeaderIdempotency)
	if key == "" || r.Method != http.MethodPost {
		return serve(r)
	}
	if !idempotencyKey.MatchString(key) {
		return reply{}, invalid("%s must be 1 to 255 printable ASCII characters without spaces", api.HeaderIdempotency)
	}
	body, err := readBody(r)
	if err != nil {
		return reply{}, err
	}
	r = r.WithContext(context.WithoutCancel(r.Context()))
	r.Body = io.NopCloser(bytes.NewReader(body))
	first, err := replay.Once(s.Replies, key, append([]byte(r.URL.RequestURI()+"\n"), canonical(body)...), func() (stored, error) {
		out, err := serve(r)
		kept := stored{Status: out.status, SandboxID: out.sandboxID}
		if err == nil && out.body != nil {
			kept.Body, err = json.Marshal(out.body)
		}
		return kept, err
	})
	out := reply{status: first.Status, sandboxID: first.SandboxID}
	if first.Body != nil {
		out.body = first.Body
	}
	switch {
	case errors.Is(err, replay.ErrMismatch):
		err = &api.Error{Code: http.StatusConflict, Reason: "idempotency_request_mismatch", Message: err.Error()}
	case errors.Is(err, replay.ErrPending):
		err = &api.Error{Code: http.StatusConflict, Reason: "idempotency_in_progress", Message: err.Error()}
	case errors.Is(err, replay.ErrLost):
		err = &api.Error{Code: http.StatusUnprocessableEntity, Reason: "idempotency_outcome_unknown", Message: err.Error()}
	}
	return out, err
}

// canonical makes JSON that differs only in spacing and the order of keys equal.
func canonical(body []byte) []byte {
	var value any
	if json.Unmarshal(body, &value) != nil {
		return body
	}
	text, _ := json.Marshal(value) // it was just decoded
	return text
}
