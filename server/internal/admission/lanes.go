package admission

import (
	"context"
	"runtime"
	"time"
)

// headStart is how long one piece of work may keep the next waiting.
const headStart = 2 * time.Second

// Lanes let a few pieces of work run at once, in order. A slow one gives up its lane
// and goes on, so it holds up no others.
type Lanes chan struct{}

// NewLanes returns two for each core.
func NewLanes() Lanes { return make(Lanes, 2*runtime.GOMAXPROCS(0)) }

// Enter waits for a lane. Call leave when the work is done.
func (l Lanes) Enter(ctx context.Context) (leave func(), err error) {
	select {
	case l <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	inLane, leave := context.WithTimeout(context.Background(), headStart)
	context.AfterFunc(inLane, func() { <-l })
	return leave, nil
}
