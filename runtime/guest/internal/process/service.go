package process

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
	"aenv/runtime/guest/internal/control"
)

// Options are a Service's surroundings.
type Options struct {
	// Stall is how long a client may take no output before it is dropped.
	Stall time.Duration
	// Groups is a directory for cgroups. Without one, a kill reaches only the process group.
	Groups string
	// Victims lists the processes that were killed for lack of memory.
	Victims func() []int
}

// Service implements the Process API.
type Service struct {
	options Options
	table   table
	groups  groups
}

// NewService returns a service, which from then on reaps every child of the calling program.
func NewService(options Options) *Service {
	children()
	return &Service{options: options, groups: groups{dir: options.Groups}}
}

const overflowNotice = "[aenv: the output buffer overflowed; the first %d bytes are lost]"

type eventStream = connect.ServerStream[pb.EventFrame]

// Start runs a command, which outlives the call but not the call's deadline.
func (s *Service) Start(ctx context.Context, req *pb.StartRequest, stream *eventStream) error {
	c, err := caller.Identify(ctx)
	if err != nil {
		return err
	}
	p, err := s.launch(c, req)
	if err != nil {
		return err
	}
	w := p.feed.follow(0, caller.From(ctx).Lossless)
	s.table.add(p)
	deadline, _ := ctx.Deadline()
	go s.supervise(p, deadline)
	return p.relay(ctx, w, stream)
}

// Connect follows a running or recent command, from the start of its output or from
// the client's offset. A client that names none is told of a gap in words.
func (s *Service) Connect(ctx context.Context, req *pb.Target, stream *eventStream) error {
	p, err := s.table.find(req.GetProcess(), true)
	if err != nil {
		return err
	}
	client := caller.From(ctx)
	w := p.feed.follow(max(client.Offset, 0), client.Lossless)
	stream.ResponseHeader().Set(control.HeaderOffset, strconv.FormatInt(w.start, 10))
	if client.Offset < 0 && w.start > 0 {
		notice := piece{fromStderr, fmt.Appendf(nil, overflowNotice+"\n", w.start)}
		if p.stdio.terminal != nil {
			notice = piece{fromTerminal, fmt.Appendf(nil, overflowNotice+"\r\n", w.start)}
		}
		w.missed = slices.Insert(w.missed, 0, notice)
	}
	return p.relay(ctx, w, stream)
}

// List returns the running commands.
func (s *Service) List(context.Context, *pb.Nothing) (*pb.Listing, error) {
	return &pb.Listing{Processes: s.table.list()}, nil
}

// SendSignal signals a command's process group, or kills its whole tree.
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
