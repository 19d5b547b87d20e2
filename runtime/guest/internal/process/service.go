package process

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
)

// Service implements the Process API.
type Service struct {
	stall time.Duration
	table table
}

// NewService returns a service that drops a client which takes no output for
// the stall time. From then on it reaps every child of the calling program.
func NewService(stall time.Duration) *Service {
	children()
	return &Service{stall: stall}
}

type eventStream = connect.ServerStream[pb.EventFrame]

// Start runs a command, which outlives the call but not the call's deadline.
func (s *Service) Start(ctx context.Context, req *pb.StartRequest, stream *eventStream) error {
	c, err := caller.Identify(ctx)
	if err != nil {
		return err
	}
	p, err := launch(c, req, s.stall)
	if err != nil {
		return err
	}
	w := p.feed.follow(caller.From(ctx).Lossless)
	s.table.add(p)
	deadline, _ := ctx.Deadline()
	go p.supervise(deadline, s.table.retire)
	return p.relay(ctx, w, stream)
}

// Connect follows a command from now on, or reports how a recent one ended.
func (s *Service) Connect(ctx context.Context, req *pb.Target, stream *eventStream) error {
	p, err := s.table.find(req.GetProcess(), true)
	if err != nil {
		return err
	}
	return p.relay(ctx, p.feed.follow(caller.From(ctx).Lossless), stream)
}

// List returns the running commands.
func (s *Service) List(context.Context, *pb.Nothing) (*pb.Listing, error) {
	return &pb.Listing{Processes: s.table.list()}, nil
}

// SendSignal signals a command's process group.
func (s *Service) SendSignal(_ context.Context, req *pb.SignalRequest) (*pb.Nothing, error) {
	switch syscall.Signal(req.GetSignal()) {
	case syscall.SIGKILL, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT:
	default:
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("signal must be SIGNAL_SIGTERM, SIGNAL_SIGKILL, or the number of SIGHUP, SIGINT or SIGQUIT"))
	}
	p, err := s.table.find(req.GetProcess(), false)
	if err != nil {
		return nil, err
	}
	err = children().signal(p.child, syscall.Signal(req.GetSignal()))
	if errors.Is(err, syscall.ESRCH) {
		return nil, notFound(req.GetProcess())
	}
	return &pb.Nothing{}, err
}

// Update resizes a command's terminal.
func (s *Service) Update(_ context.Context, req *pb.ResizeRequest) (*pb.Nothing, error) {
	p, err := s.table.find(req.GetProcess(), false)
	if err != nil || req.GetPty() == nil {
		return &pb.Nothing{}, err
	}
	if p.stdio.terminal == nil {
		return nil, p.lacks("terminal")
	}
	return &pb.Nothing{}, resize(p.stdio.terminal, req.GetPty().GetSize())
}

func (p *process) lacks(what string) error {
	return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("process %d has no %s", p.pid, what))
}
