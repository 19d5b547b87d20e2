package process

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
)

// SendInput returns once the kernel has taken all of the input.
func (s *Service) SendInput(ctx context.Context, req *pb.InputRequest) (*pb.Nothing, error) {
	p, err := s.table.find(req.GetProcess(), false)
	if err != nil {
		return nil, err
	}
	return &pb.Nothing{}, p.write(ctx, req.GetInput())
}

// StreamInput writes inputs, in order, to the command that its start event names.
func (s *Service) StreamInput(ctx context.Context, stream *connect.ClientStream[pb.InputFrame]) (*pb.Nothing, error) {
	var p *process
	for stream.Receive() {
		var err error
		switch frame := stream.Msg(); {
		case frame.GetStart() != nil:
			p, err = s.table.find(frame.GetStart().GetProcess(), false)
		case frame.GetData() != nil && p == nil:
			err = connect.NewError(connect.CodeInvalidArgument, errors.New("input came before the start event"))
		case frame.GetData() != nil:
			err = p.write(ctx, frame.GetData().GetInput())
		}
		if err != nil {
			return nil, err
		}
	}
	return &pb.Nothing{}, stream.Err()
}

// CloseStdin ends a command's input. Repeating it is no error.
func (s *Service) CloseStdin(_ context.Context, req *pb.Target) (*pb.Nothing, error) {
	p, err := s.table.find(req.GetProcess(), false)
	if err != nil {
		return nil, err
	}
	if p.stdio.terminal != nil {
		return nil, p.lacks("stdin to close: send Ctrl-D (0x04) to its terminal")
	}
	if p.stdio.stdin != nil {
		p.stdio.stdin.Close()
	}
	return &pb.Nothing{}, nil
}

func (p *process) write(ctx context.Context, in *pb.Input) error {
	file, data, name := p.stdio.stdin, in.GetStdin(), "open stdin"
	switch in.GetTo().(type) {
	case nil:
		return connect.NewError(connect.CodeInvalidArgument, errors.New("input needs stdin or pty"))
	case *pb.Input_Pty:
		file, data, name = p.stdio.terminal, in.GetPty(), "terminal"
	}
	if file == nil {
		return p.lacks(name)
	}
	select {
	case p.writing <- struct{}{}:
		defer func() { <-p.writing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	err := writeUntil(ctx, file, data)
	if errors.Is(err, os.ErrClosed) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.EIO) {
		return p.lacks(name)
	}
	return err
}

// writeUntil gives up on a command that does not read when ctx ends.
func writeUntil(ctx context.Context, file *os.File, data []byte) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = file.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	_, err := file.Write(data)
	if stop() {
		return err
	}
	<-interrupted
	_ = file.SetWriteDeadline(never)
	return ctx.Err()
}
