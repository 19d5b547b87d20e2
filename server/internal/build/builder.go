package build

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"aenv/blockdev/blockd"
	"aenv/internal/buildstep"
	"aenv/internal/wait"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/template"
	"aenv/server/internal/transcript"
)

// A step's capture waits this long for room, and tries this often.
const (
	roomTimeout = 10 * time.Minute
	roomPause   = 2 * time.Second
)

// builder is the machine in which a build's steps run.
type builder struct {
	*machine.Machine
	daemon  *guest.Daemon
	uploads *Uploads
	timeout time.Duration // of a step
}

// startBuilder gives the guest no defaults, since each step brings its own.
func (s *Service) startBuilder(ctx context.Context, disk repo.Digest, image *repo.Image) (*builder, error) {
	token := rand.Text()
	m, err := s.opts.Host.Start(ctx, machine.Launch{
		Run: "build." + rand.Text()[:12], Source: blockd.Source{Manifest: disk, DiskOnly: true}, Model: s.opts.Host.Model(image.CPUs, image.MemoryMiB),
		Init: guest.Init{AccessToken: token, Drives: template.InitOf(image).Drives, Grow: image.Grown},
	})
	if err != nil {
		return nil, fmt.Errorf("the builder does not boot: %w", err)
	}
	return &builder{m, guest.NewDaemon(m, token), s.Uploads, s.opts.StepTimeout}, nil
}

// limited ends a step early if its time or the guest does, and then says why.
func (b *builder) limited(ctx context.Context, step func(context.Context) error) error {
	ctx, stop := context.WithTimeoutCause(ctx, b.timeout, fmt.Errorf("it did not end in %s, which is this node's build.step_timeout", b.timeout))
	defer stop()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(b.Alive(), func() { cancel(fmt.Errorf("the builder stopped: %w", b.Err())) })()
	err := step(ctx)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// advance does a step and captures the disks.
func (b *builder) advance(ctx context.Context, step func(context.Context) error, say func(string)) (string, error) {
	if err := b.limited(ctx, step); err != nil {
		return "", err
	} else if err := b.limited(ctx, b.Flush); err != nil {
		return "", err
	}
	return whenRoom(ctx, func() (string, error) { return b.Capture(machine.Capture{DiskOnly: true, Shared: true}) }, say)
}

// whenRoom repeats a capture while staging is full, which the commits of others mend.
func whenRoom(ctx context.Context, capture func() (string, error), say func(string)) (name string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	err := wait.Retry(ctx, roomPause, roomPause, func(try int) (err error) {
		if name, err = capture(); !errors.Is(err, fault.ErrBusy) {
			return wait.Final(err)
		} else if try == 1 {
			say("Waiting for room in the node's staging area")
		}
		return err
	})
	return name, err
}

// ask has the guest do a Dockerfile's step. No secret comes back in its output.
func (b *builder) ask(ctx context.Context, request buildstep.Request, show func(line string)) error {
	mask := masker(request.Secrets).Replace
	text, err := json.Marshal(request)
	if err != nil {
		return err
	}
	p, err := b.daemon.Start(ctx, guest.Command{Args: []string{buildstep.Program}, User: "root", Dir: "/", Stdin: true})
	if err != nil {
		return err
	} else if err := b.daemon.SendStdin(ctx, p.PID, text); err != nil {
		p.Close()
		return err
	}
	err = transcript.Follow(p, func(line string) { show(mask(line)) })
	if failed, ok := errors.AsType[*transcript.Failure](err); ok {
		if request.Run == nil && len(failed.Tail) > 0 {
			return errors.New(failed.Tail[len(failed.Tail)-1])
		}
		for i, line := range failed.Tail {
			failed.Tail[i] = mask(line)
		}
	}
	return err
}

// masker hides each line of the secrets, and each of their longer words.
func masker(secrets map[string][]byte) *strings.Replacer {
	const shortestWord = 8
	var hidden, pairs []string
	for _, secret := range secrets {
		for line := range strings.Lines(transcript.Clean(string(secret))) {
			hidden = append(hidden, strings.TrimSpace(line))
			hidden = append(hidden, slices.DeleteFunc(strings.Fields(line), func(word string) bool { return len(word) < shortestWord })...)
		}
	}
	slices.SortFunc(hidden, func(a, b string) int { return len(b) - len(a) })
	for _, text := range slices.DeleteFunc(hidden, func(text string) bool { return text == "" }) {
		pairs = append(pairs, text, "****")
	}
	return strings.NewReplacer(pairs...)
}

// do does a step of E2B's.
func (b *builder) do(ctx context.Context, w *work, show func(line string)) error {
	if w.Account != nil {
		if err := b.daemon.AddUser(ctx, *w.Account); err != nil {
			return err
		}
	}
	for _, dir := range w.Dirs {
		if err := b.daemon.MakeDir(ctx, dir.User, dir.Path); err != nil {
			return err
		}
	}
	switch {
	case w.Command != nil:
		return b.run(ctx, *w.Command, show)
	case w.Copy != nil:
		archive, err := b.uploads.open(w.FilesHash)
		if err != nil {
			return err
		}
		defer archive.Close()
		return b.daemon.Copy(ctx, *w.Copy, archive)
	case w.FreeBytes > 0:
		return b.checkFree(ctx, w.FreeBytes)
	}
	return nil
}

// run words its errors as E2B does, since callers match them.
func (b *builder) run(ctx context.Context, cmd guest.Command, show func(line string)) error {
	err := transcript.Run(ctx, b.daemon, cmd, show)
	if errors.Is(err, guest.ErrUnknownUser) {
		err = fmt.Errorf("command failed: unauthenticated: invalid username: '%s'", brief(cmd.User))
	}
	if err != nil {
		return fmt.Errorf("failed to run command '%s': %w", brief(cmd.Script+strings.Join(cmd.Args, " ")), err)
	}
	return nil
}

func (b *builder) checkFree(ctx context.Context, want int64) error {
	metrics, err := b.Metrics(ctx)
	if free := metrics.DiskTotal - metrics.DiskUsed; err == nil && free < want {
		return fmt.Errorf("the disk has %d MiB free, and minFreeDiskMb is %d", free>>20, want>>20)
	}
	return err
}
