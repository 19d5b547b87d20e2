package docker

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/moby/api/types/container"

	"aenv/runtime/guest"
	"aenv/server/api"
)

// stopSeconds is how long a command gets to end, unless the client says otherwise.
const stopSeconds = 10

// nameHosts is given the host's name and then lines for /etc/hosts.
const nameHosts = `[ -z "$0" ] || echo "$0" >/proc/sys/kernel/hostname; [ -z "$0" ] || echo "$0" >/etc/hostname; printf '%s\n' "$@" >>/etc/hosts`

var errNotModified = errors.New("it is so already")

func (c call) changed(err error) error {
	if errors.Is(err, errNotModified) {
		return c.done(http.StatusNotModified, nil)
	}
	return c.done(http.StatusNoContent, err)
}

// inTurn gives a change a state that no other changes meanwhile.
func (b *box) inTurn(change func(state) error) error {
	b.turn.Lock()
	defer b.turn.Unlock()
	s := b.now()
	if s.isRemoved() {
		return noContainer(s.ID)
	}
	return change(s)
}

// needRunning refuses what needs a container's processes.
func (s state) needRunning() error {
	switch s.Status {
	case container.StateRunning:
		return nil
	case container.StatePaused:
		return conflict("container %s is paused, unpause the container first", s.ID)
	default:
		return conflict("container %s is not running", s.ID)
	}
}

func (c call) start(b *box) error { return c.changed(b.start()) }

func (b *box) start() error {
	failed := false
	err := b.inTurn(func(s state) error {
		if s.Status == container.StateRunning {
			return errNotModified
		} else if s.isUp() {
			return s.needRunning()
		}
		_, logSize, _ := b.watch()
		next := run{Started: time.Now().UTC(), LogStart: logSize}
		p, err := b.launch(s, &next)
		if failed = err != nil; failed {
			b.closePorts()
			code, message := startFailure(s.argv()[0], err)
			b.complain("save a container", b.change(func(s *state) { s.ExitCode, s.Error = code, message; s.Exits++ }))
			if code == exitFailed {
				return err
			}
			return invalid("%s", message)
		}
		defer b.supervise(p, true)
		return b.change(func(s *state) { s.Status, s.run = container.StateRunning, next })
	})
	if failed && b.now().Host.AutoRemove {
		b.complain("remove a container", b.remove(true))
	}
	return err
}

func (b *box) launch(s state, next *run) (_ *guest.Process, err error) {
	if next.Ports, err = b.publish(s.Host.PortBindings); err != nil {
		return nil, err
	} else if err := b.daemon.MakeDir(b.ctx, "root", s.dir()); err != nil { // which also wakes it
		return nil, err
	}
	if hosts, _ := hostsOf(s); len(hosts) > 0 && s.Started.IsZero() { // checkSettings has seen them
		if err := b.shell(nameHosts, append([]string{s.Config.Hostname}, hosts...)...); err != nil {
			return nil, err
		}
	}
	cmd := s.command(s.argv(), nil, s.Config.Tty, s.Host.ConsoleSize)
	cmd.Stdin, cmd.Service = s.Config.OpenStdin, true
	p, err := b.passive.Start(b.ctx, cmd)
	if err == nil {
		next.PID = p.PID
	}
	return p, err
}

// finish ends a run, with all its processes. A cause says that the command was lost.
func (b *box) finish(exit guest.Exit, cause error) {
	b.complain("end a container's run", b.inTurn(func(s state) error {
		if b.closePorts(); cause == nil && !s.Host.AutoRemove {
			b.complain("end a container's processes", errors.Join(b.resume(s), b.shell(`kill -9 -1; :`)))
		}
		return b.change(func(s *state) {
			s.Status, s.Finished, s.ExitCode, s.Ports = container.StateExited, time.Now().UTC(), codeOf(exit), nil
			if s.OOM = strings.Contains(exit.Cause, "memory"); cause != nil {
				s.Error = messageOf(cause)
			}
			s.Exits++
		})
	}))
	if b.now().Host.AutoRemove {
		b.complain("remove a container", b.remove(false))
	}
}

// linuxSignals are in the order of their numbers, which need not be this system's.
var linuxSignals = strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU
	URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`)

func signalOf(name string) (int, error) {
	const highest = 64
	number, err := strconv.Atoi(name)
	if err != nil {
		number = slices.Index(linuxSignals, strings.TrimPrefix(strings.ToUpper(name), "SIG")) + 1
	}
	if number < 1 || number > highest {
		return 0, invalid("invalid signal: %.40s", name)
	}
	return number, nil
}

// signal reaches the command alone, as in Docker. It resumes a paused container.
func (b *box) signal(name string) (before state, err error) {
	number, err := signalOf(name)
	if err != nil {
		return before, err
	}
	err = b.inTurn(func(s state) error {
		if before = s; !s.isUp() {
			return s.needRunning()
		} else if err := b.resume(s); err != nil {
			return err
		}
		defer b.wake()
		if number != int(syscall.SIGKILL) {
			return b.shell(`kill -"$0" "$1" 2>/dev/null; :`, strconv.Itoa(number), strconv.Itoa(s.PID))
		} else if err := b.daemon.Signal(b.ctx, s.PID, syscall.SIGKILL); !errors.Is(err, guest.ErrNotFound) {
			return err
		}
		return nil
	})
	return before, err
}

func (b *box) awaitExit(ctx context.Context, before state) error {
	_, err := b.await(ctx, func(s state) bool { return s.Exits > before.Exits })
	return err
}

func (c call) kill(b *box) error {
	name := cmp.Or(c.query("signal"), "KILL")
	before, err := b.signal(name)
	if number, _ := signalOf(name); err == nil && number == int(syscall.SIGKILL) {
		err = b.awaitExit(c.r.Context(), before)
	}
	return c.changed(err)
}

func (c call) stop(b *box) error { return c.changed(c.halt(b)) }

func (c call) restart(b *box) error {
	if b.now().Host.AutoRemove {
		return conflict("a container that is removed when it exits cannot be restarted")
	} else if err := c.halt(b); err != nil && !errors.Is(err, errNotModified) {
		return err
	}
	return c.start(b)
}

// halt goes on if its client leaves.
func (c call) halt(b *box) error {
	s := b.now()
	seconds, err := strconv.Atoi(cmp.Or(c.query("t"), strconv.Itoa(*cmp.Or(s.Config.StopTimeout, new(stopSeconds)))))
	if err != nil {
		return invalid("t must be a number of seconds, not %.40q", c.query("t"))
	}
	if s, err = b.signal(cmp.Or(c.query("signal"), s.Config.StopSignal, "TERM")); s.ID != "" && !s.isUp() {
		return errNotModified
	} else if err != nil {
		return err
	}
	defer b.keepAwake()()
	patience := c.ctx
	if seconds >= 0 {
		var cancel context.CancelFunc
		patience, cancel = context.WithTimeout(c.ctx, time.Duration(seconds)*time.Second)
		defer cancel()
	}
	if b.awaitExit(patience, s) == nil {
		return nil
	} else if now, err := b.signal("KILL"); err != nil && now.isUp() {
		return err
	}
	return b.awaitExit(c.ctx, s)
}

func (c call) pause(b *box) error {
	return c.changed(b.inTurn(func(s state) error {
		if err := s.needRunning(); err != nil {
			return err
		} else if err := b.Node.Pause(b.ctx, s.Sandbox.SandboxID); err != nil {
			return err
		}
		return b.change(func(s *state) { s.Status = container.StatePaused })
	}))
}

func (c call) unpause(b *box) error {
	return c.changed(b.inTurn(func(s state) error {
		if s.Status != container.StatePaused {
			return conflict("container %s is not paused", s.ID)
		}
		return b.resume(s)
	}))
}

// resume needs the turn. It leaves a container alone that is not paused.
func (b *box) resume(s state) error {
	if s.Status != container.StatePaused {
		return nil
	} else if _, err := b.Node.Connect(b.ctx, s.Sandbox.SandboxID, api.Connect{Timeout: b.lease()}); err != nil {
		return err
	}
	defer b.wake()
	return b.change(func(s *state) { s.Status = container.StateRunning })
}

// withFiles lets a paused container run for as long as its files are used.
func (b *box) withFiles(use func() error) error {
	defer b.wake()
	if b.now().Status != container.StatePaused {
		return use()
	}
	return b.inTurn(func(s state) error {
		if s.Status != container.StatePaused {
			return use()
		} else if _, err := b.Node.Connect(b.ctx, s.Sandbox.SandboxID, api.Connect{Timeout: b.lease()}); err != nil {
			return err
		}
		defer func() { b.complain("pause a container again", b.Node.Pause(b.ctx, s.Sandbox.SandboxID)) }()
		return use()
	})
}

func (c call) wait(b *box) error {
	before := b.now()
	wanted := map[string]func(state) bool{
		"not-running": func(s state) bool { return !s.isUp() }, "next-exit": func(s state) bool { return s.Exits > before.Exits }, "removed": state.isRemoved,
	}[cmp.Or(c.query("condition"), "not-running")]
	if wanted == nil {
		return invalid("invalid condition: %.40q", c.query("condition"))
	} else if before.isUp() {
		defer b.keepAwake()()
	}
	_ = c.answer(http.StatusOK, nil)
	c.flush() // `docker run` starts the container only then
	s, err := b.await(c.r.Context(), wanted)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	reply := container.WaitResponse{StatusCode: int64(s.ExitCode)}
	if s.Error != "" && !s.Finished.IsZero() {
		reply.Error = &container.WaitExitError{Message: s.Error}
	}
	return c.write(reply)
}

func (c call) remove(b *box) error { return c.changed(b.remove(c.flag("force"))) }

// remove leaves the name free. It ends whatever has the turn, and does not wait for that.
func (b *box) remove(force bool) error {
	s := b.now()
	if s.isUp() && !force {
		return conflict("cannot remove container %q: container is %s: stop the container before removing or force remove", "/"+s.Name, s.Status)
	}
	b.removing.Add(1)
	defer b.removing.Add(-1)
	if err := b.Node.Delete(b.Endpoint.ctx, s.Sandbox.SandboxID); err != nil && !isAbsent(err) {
		return err
	}
	b.cancel()
	b.Endpoint.mu.Lock()
	if delete(b.boxes, s.ID); b.names[s.Name] == b {
		delete(b.names, s.Name)
	}
	b.Endpoint.mu.Unlock()
	b.turn.Lock()
	defer b.turn.Unlock()
	b.closePorts()
	return b.change(func(s *state) {
		if s.isUp() {
			s.ExitCode = exitKilled
		}
		s.Status = container.StateRemoving
	})
}
