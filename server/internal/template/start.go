package template

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/transcript"
)

// settleTime is what a start command gets if there is no ready command, as on E2B.
const settleTime = 20 * time.Second

// InitOf gives a guest that boots from disk an image's defaults and drives.
func InitOf(image *repo.Image) guest.Init {
	if image == nil {
		return guest.Init{}
	}
	in := guest.Init{Env: map[string]string{}, User: image.User, WorkDir: image.WorkDir, Grow: image.Grown, Systemd: image.Systemd}
	for _, pair := range image.Env {
		if name, value, ok := strings.Cut(pair, "="); ok && name != "" {
			in.Env[name] = value
		}
	}
	for i, d := range image.Drives {
		in.Drives = append(in.Drives, guest.Drive{Disk: i + 1, Path: d.Path, SubPath: d.SubPath, ReadOnly: d.ReadOnly})
	}
	return in
}

// RunStart leaves an image's start command running, if it has one, in a machine
// that has booted from disk. It does not wait for the ready command.
func RunStart(ctx context.Context, m http.RoundTripper, image *repo.Image, token string) error {
	daemon := guest.NewDaemon(m, token)
	if err := awaitSystemd(ctx, daemon, image, systemdPatience, nil); err != nil || image == nil || image.Start == nil || image.Start.Command == "" {
		return err
	}
	p, err := daemon.Start(ctx, service(*image.Start))
	if err != nil {
		return fmt.Errorf("the template's start command: %w", err)
	}
	p.Close()
	return nil
}

func commandOf(s repo.Start, script string) guest.Command {
	return guest.Command{Script: script, User: s.User, Dir: s.WorkDir}
}

func service(s repo.Start) guest.Command {
	cmd := commandOf(s, s.Command)
	cmd.Service = true
	return cmd
}

// startAndWait returns once the ready command has succeeded. The start command
// may have ended by then, but not badly.
func startAndWait(parent context.Context, m *machine.Machine, s repo.Start, limit time.Duration, log Log) error {
	ctx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	defer context.AfterFunc(m.Alive(), func() { cancel(fmt.Errorf("the guest stopped: %w", m.Err())) })()
	daemon, ended := guest.NewDaemon(m, ""), make(chan struct{})
	if s.Command == "" {
		close(ended)
	} else {
		log.printf("Start command: %s", s.Command)
		p, err := daemon.Start(ctx, service(s))
		if err != nil {
			return fault.New(fault.ErrInvalid, "the start command failed: %w", err)
		}
		go func() {
			defer close(ended)
			if err := transcript.Follow(p, log); err != nil {
				cancel(fault.New(fault.ErrInvalid, "the start command failed: %w", err))
			}
		}()
	}
	var err error
	if s.Ready != "" {
		log.printf("Ready command: %s", s.Ready)
		err = awaitReady(ctx, m, s, limit, log)
	} else {
		log.printf("There is no ready command, so the start command gets %s", settleTime)
		select {
		case <-ended:
		case <-time.After(settleTime):
		}
	}
	done := errors.New("done")
	cancel(done)
	<-ended
	if cause := context.Cause(ctx); !errors.Is(cause, done) {
		return cause
	}
	return err
}
