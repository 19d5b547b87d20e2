package template

import (
	"cmp"
	"context"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/fault"
	"aenv/server/internal/transcript"
)

var plainWord = regexp.MustCompile(`^[\w@%+:,./-]+$`)

// script returns a shell's command that runs argv, or "" for none.
func script(argv []string) string {
	if len(argv) == 0 {
		return ""
	}
	words := []string{"exec"}
	for _, word := range argv {
		if !plainWord.MatchString(word) {
			word = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

// Entrypoint returns an image's ENTRYPOINT and CMD as a start command, or "".
func Entrypoint(image *repo.Image) string { return script(slices.Concat(image.Entrypoint, image.Cmd)) }

// HealthCheck returns an image's HEALTHCHECK as a ready command, or "".
func HealthCheck(image *repo.Image) string {
	switch test := image.Health; {
	case len(test) < 2:
		return ""
	case test[0] != "CMD-SHELL":
		return script(test[1:])
	case len(image.Shell) > 0:
		return script(slices.Concat(image.Shell, test[1:]))
	default:
		return script(slices.Concat([]string{"/bin/sh", "-c"}, test[1:]))
	}
}

// ErrNoEntrypoint refuses to run what an image does not have.
var ErrNoEntrypoint = fault.New(fault.ErrInvalid, "init is entrypoint, and the image has no ENTRYPOINT or CMD")

// LacksEntrypoint reports whether a sandbox has to start the image's command itself, since the template has not.
func (t Template) LacksEntrypoint() (bool, error) {
	switch {
	case t.captured:
		return false, fault.New(fault.ErrInvalid, "a captured machine takes no init: use a snapshot of its disk alone")
	case t.Image == nil || Entrypoint(t.Image) == "":
		return false, ErrNoEntrypoint
	}
	return t.Image.Start == nil || t.Image.Start.Command != Entrypoint(t.Image), nil
}

// RunEntrypoint leaves an image's ENTRYPOINT and CMD running, with the sandbox's variables.
func RunEntrypoint(ctx context.Context, m http.RoundTripper, image *repo.Image, token string) error {
	p, err := guest.NewDaemon(m, token).Start(ctx, guest.Command{Args: slices.Concat(image.Entrypoint, image.Cmd), User: cmp.Or(image.User, "root"), Service: true})
	if err != nil {
		return fault.New(fault.ErrInvalid, "the image's entrypoint: %w", err)
	}
	p.Close()
	return nil
}

// systemdPatience is how long a resume from the disks waits for systemd's start-up.
const systemdPatience = 2 * time.Minute

// systemdScript succeeds once the start-up has ended, also if some units have failed.
const systemdScript = `[ -x /lib/systemd/systemd ] || [ -x /usr/lib/systemd/systemd ] || { echo the image has no systemd; exit 1; }
until [ -S /run/systemd/private ]; do sleep 0.1; done
echo "systemd is $(systemctl is-system-running --wait)"; systemctl --failed --no-legend --plain`

func awaitSystemd(ctx context.Context, daemon *guest.Daemon, image *repo.Image, limit time.Duration, log Log) error {
	if image == nil || !image.Systemd {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	switch err := transcript.Run(limited, daemon, guest.Command{Args: []string{"/bin/sh", "-c", systemdScript}, User: "root", Dir: "/"}, log); {
	case err == nil || ctx.Err() != nil:
		return err
	case limited.Err() != nil:
		return fault.New(fault.ErrInvalid, "systemd did not end its start-up in %s", limit)
	default:
		return fault.New(fault.ErrInvalid, "init is systemd: %w", err)
	}
}
