// Package process serves the Process API: commands, their input and their output.
package process

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"connectrpc.com/connect"

	pb "aenv/runtime/guest/internal/api/processpb"
	"aenv/runtime/guest/internal/caller"
)

// lingering is how long output is awaited from children that outlive the
// leader, such as the tee in `exec > >(tee log)`.
const lingering = 100 * time.Millisecond

var never time.Time

// process is one command.
type process struct {
	*child
	tag     *string
	config  *pb.Command // guarded by the table, which drops it at the end
	stdio   *stdio
	feed    feed
	writing chan struct{} // full while input is being written

	done chan struct{} // closed after the last output has been published
	end  *pb.Ended     // set before done is closed
}

// launch starts a command in a session of its own. The caller must supervise it.
func (s *Service) launch(c *caller.Caller, req *pb.StartRequest) (*process, error) {
	cmd, err := resolve(c, req.GetProcess())
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	files, err := openStdio(c, req)
	if err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	defer files.closeTheirs()
	cmd.attr.Files = files.theirs
	cmd.attr.Sys.Setctty = files.terminal != nil
	leader, err := s.spawn(cmd)
	if err != nil {
		files.closeOurs()
		err = fmt.Errorf("start %s in %s as %s: %w", cmd.path, cmd.attr.Dir, c.Name, err)
		if errors.Is(err, syscall.ENOENT) {
			err = fmt.Errorf("%w: %w", errNoProgram, err)
		}
		return nil, connect.NewError(spawnCode(err), err)
	}
	return &process{
		child: leader, tag: req.Tag, config: req.GetProcess(), stdio: files,
		feed: feed{stall: s.options.Stall}, writing: make(chan struct{}, 1), done: make(chan struct{}),
	}, nil
}

// spawn does without a group that the guest has removed, or that its kernel cannot use.
func (s *Service) spawn(cmd *command) (*child, error) {
	if g := s.groups.take(); g != nil {
		if leader, err := children().spawn(cmd.path, cmd.argv, &cmd.attr, g); err == nil {
			return leader, nil
		}
		g.remove()
	}
	return children().spawn(cmd.path, cmd.argv, &cmd.attr, nil)
}

func spawnCode(err error) connect.Code {
	var errno syscall.Errno
	errors.As(err, &errno)
	switch errno {
	case syscall.EAGAIN, syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE, syscall.EIO:
		return connect.CodeInternal
	default:
		return connect.CodeInvalidArgument
	}
}

// supervise sees the process to its end, and kills its tree at the deadline, if
// there is one. It is retired before any follower learns of the end.
func (s *Service) supervise(p *process, deadline time.Time) {
	outputs := p.stdio.outputs()
	var drained sync.WaitGroup
	drained.Add(len(outputs))
	for _, o := range outputs {
		go o.pump(&p.feed, &drained, p.done)
	}
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), func() { _ = children().signal(p.child, syscall.SIGKILL) }).Stop()
	}
	status := <-p.exited
	late := !deadline.IsZero() && !time.Now().Before(deadline)
	if p.stdio.stdin != nil {
		p.stdio.stdin.Close()
	}
	for _, o := range outputs {
		_ = o.file.SetReadDeadline(time.Now().Add(lingering)) // fails if the output has ended
	}
	drained.Wait()
	p.end = ending(status)
	if killed := p.killed.Load(); killed && late && status.Signaled() {
		p.end.Error = new(p.end.Status + ": its timeout passed")
	} else if !killed && s.ranOutOfMemory(p.pid, status) {
		p.end.Error = new(p.end.Status + ": the guest ran out of memory")
	}
	if p.group != nil {
		p.group.spoilt = p.killed.Load()
		s.groups.release(p.group)
	}
	s.table.retire(p)
	close(p.done)
}

// ranOutOfMemory reports whether the kernel killed the leader for that, or a later
// process whose death the leader passed on as a shell does.
func (s *Service) ranOutOfMemory(leader int, status syscall.WaitStatus) bool {
	passedOn := status.ExitStatus() == 128+int(syscall.SIGKILL)
	return (passedOn || status.Signal() == syscall.SIGKILL) &&
		slices.ContainsFunc(s.options.Victims(), func(pid int) bool { return pid == leader || passedOn && pid > leader })
}

func ending(status syscall.WaitStatus) *pb.Ended {
	end := &pb.Ended{ExitCode: int32(status.ExitStatus()), Exited: status.Exited(), Status: "exit status 0"}
	switch {
	case status.Signaled():
		end.Status = "signal: " + status.Signal().String()
	case end.ExitCode != 0:
		end.Status = fmt.Sprintf("exit status %d", end.ExitCode)
	default:
		return end
	}
	end.Error = &end.Status
	return end
}
