package process

import (
	"context"
	"fmt"
	"time"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
)

// relay streams the start, w's output with keepalives, and the end.
func (p *process) relay(ctx context.Context, w *follower, stream *eventStream) error {
	defer p.feed.leave(w)
	interval := caller.From(ctx).Keepalive
	quiet := time.NewTimer(interval)
	defer quiet.Stop()
	for event := (&pb.Event{Kind: &pb.Event_Start{Start: &pb.Started{Pid: uint32(p.pid)}}}); ; {
		if err := stream.Send(&pb.EventFrame{Event: event}); err != nil || event.GetEnd() != nil {
			return err
		}
		quiet.Reset(interval)
		var err error
		if event, err = p.next(ctx, w, quiet.C); err != nil {
			return err
		}
	}
}

func (p *process) next(ctx context.Context, w *follower, quiet <-chan time.Time) (*pb.Event, error) {
	if len(w.missed) > 0 {
		out := w.missed[0]
		w.missed[0], w.missed = piece{}, w.missed[1:]
		return out.event(), nil
	}
	select {
	case out := <-w.output:
		return out.event(), nil
	case <-quiet:
		return &pb.Event{Kind: &pb.Event_Keepalive{Keepalive: &pb.Nothing{}}}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-w.gone:
	case <-p.done:
	}
	// Neither an end with output missing nor a kill at this call's own
	// deadline may pass for a result.
	select {
	case <-w.gone:
		return nil, connect.NewError(connect.CodeAborted,
			fmt.Errorf("process %d went on without this stream, which was not read for %v; connect to it again", p.pid, p.feed.stall))
	default:
	}
	if len(w.output) > 0 {
		return (<-w.output).event(), nil
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return nil, context.DeadlineExceeded
	}
	return &pb.Event{Kind: &pb.Event_End{End: p.end}}, nil
}
