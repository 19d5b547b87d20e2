package repo

import "context"

// Probe checks now, rather than at the first name, that the store can keep
// racing writers apart, and says in a few words how it does. It may need
// permission to write. A store that needs no check gives an empty answer.
func (r *Repo) Probe(ctx context.Context) (string, error) {
	if s, ok := r.store.(interface {
		Probe(context.Context) (string, error)
	}); ok {
		return s.Probe(ctx)
	}
	return "", nil
}
