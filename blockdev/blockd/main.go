package blockd

import (
	"context"
	"errors"
)

// Main runs a block server until ctx ends or a client shuts it down. args are
// the arguments that Start appended to its command.
func Main(_ context.Context, _ []string) error {
	return errors.ErrUnsupported
}
