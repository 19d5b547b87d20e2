package docker

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/gorilla/mux"
	"github.com/moby/moby/api/types/container"

	"aenv/runtime/guest"
)

// execMemory is how long an exec is known before its start, and after its end.
const execMemory = 10 * time.Minute

// execution is an exec. Its pid is set before started is closed, and its code before ended is.
type execution struct {
	container.ExecCreateRequest
	id             string
	box            *box
	forget         *time.Timer
	begun          atomic.Bool
	started, ended chan struct{}
	pid, code      int
}

func (c call) createExec(b *box) error {
	x := &execution{id: newID(), box: b, started: make(chan struct{}), ended: make(chan struct{})}
	if err := cmp.Or(c.decode(&x.ExecCreateRequest), b.now().needRunning()); err != nil {
		return err
	} else if len(x.Cmd) == 0 {
		return invalid("No exec command specified")
	}
	e := c.Endpoint
	e.mu.Lock()
	e.execs[x.id], x.forget = x, time.AfterFunc(execMemory, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.execs, x.id)
	})
	e.mu.Unlock()
	return c.answer(http.StatusCreated, container.ExecCreateResponse{ID: x.id})
}

func withExec(handle func(call, *execution) error) func(call) error {
	return func(c call) error {
		id := mux.Vars(c.r)["id"]
		c.mu.Lock()
		x := c.execs[id]
		c.mu.Unlock()
		if x == nil {
			return refuse(http.StatusNotFound, "No such exec instance: %.80s", id)
		}
		defer x.box.use()()
		return handle(c, x)
	}
}

func (c call) startExec(x *execution) error {
	var request container.ExecStartRequest
	if err := cmp.Or(c.decode(&request), x.box.now().needRunning()); err != nil {
		return err
	} else if x.begun.Swap(true) {
		return conflict("exec command %s has already run", x.id)
	}
	x.forget.Stop()
	b := x.box
	cmd := b.now().command(x.Cmd, x.Env, x.Tty, *cmp.Or(request.ConsoleSize, x.ConsoleSize, new([2]uint)))
	cmd.User, cmd.Dir, cmd.Stdin = cmp.Or(x.User, cmd.User), cmp.Or(x.WorkingDir, cmd.Dir), x.AttachStdin && !request.Detach
	if request.Detach {
		c.work.Go(func() { x.run(cmd, frames{to: io.Discard}) })
		<-x.started
		return c.done(http.StatusOK, nil)
	}
	s, err := c.hijack(frames{terminal: request.Tty, wanted: [3]bool{stdout: x.AttachStdout, stderr: x.AttachStderr}})
	if err != nil {
		close(x.started)
		return err
	}
	c.work.Go(func() { // the command runs on if its client goes
		defer s.end()
		x.run(cmd, s.frames)
	})
	var take func([]byte) error
	if <-x.started; cmd.Stdin && x.pid != 0 {
		take = b.stdinOf(s, x.pid, x.Tty)
	}
	s.feed(take)
	return nil
}

// run notes the exit code before it returns, since clients ask for it only once.
func (x *execution) run(cmd guest.Command, out frames) {
	defer x.forget.Reset(execMemory)
	defer close(x.ended)
	b := x.box
	p, err := b.daemon.Start(b.ctx, cmd)
	if err != nil {
		close(x.started)
		code, message := startFailure(cmd.Args[0], err)
		if x.code = code; code != exitNoProgram {
			x.code = exitCannotRun
		}
		fmt.Fprintf(frameWriter{out, stdout}, "%s\r\n", message)
		return
	}
	x.pid = p.PID
	close(x.started)
	b.serve()
	exit, err := b.follow(&stream{p, true}, frameWriter{out, stdout}, frameWriter{out, stderr}, nil)
	if x.code = codeOf(exit); b.ctx.Err() == nil && err != nil {
		fmt.Fprintf(frameWriter{out, stderr}, "aenv: %v\n", err)
	}
}

func (c call) inspectExec(x *execution) error {
	reply := container.ExecInspectResponse{
		ID: x.id, ContainerID: x.box.now().ID, OpenStdin: x.AttachStdin, OpenStdout: x.AttachStdout, OpenStderr: x.AttachStderr,
		ProcessConfig: &container.ExecProcessConfig{Tty: x.Tty, Entrypoint: x.Cmd[0], Arguments: x.Cmd[1:], User: x.User, Privileged: &x.Privileged},
	}
	if x.begun.Load() {
		<-x.started // a client would signal the PID 0
		reply.Pid = x.pid
		select {
		case <-x.ended:
			reply.ExitCode = &x.code
		default:
			reply.Running = true
		}
	}
	return c.answer(http.StatusOK, reply)
}

func (c call) resizeExec(x *execution) error {
	select {
	case <-x.started:
		return c.resizeTo(x.box, x.pid)
	case <-c.r.Context().Done():
		return c.r.Context().Err()
	}
}
