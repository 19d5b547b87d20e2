package template

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"aenv/internal/wait"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/fault"
	"aenv/server/internal/machine"
	"aenv/server/internal/transcript"
)

// The pause between tries of a ready command doubles.
const (
	firstReadyPause = 100 * time.Millisecond
	lastReadyPause  = 2 * time.Second
	readyReminder   = 30 * time.Second
)

// awaitReady repeats the ready command until it succeeds.
func awaitReady(ctx context.Context, m *machine.Machine, s repo.Start, limit time.Duration, log Log) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	try, last, told := readyCheck(ctx, m, s, log), errors.New("it did not end"), time.Now()
	if wait.Retry(ctx, firstReadyPause, lastReadyPause, func(int) error {
		err := try()
		if err != nil && ctx.Err() == nil {
			if last = err; time.Since(told) > readyReminder {
				log.printf("Not ready yet: %v", last)
				told = time.Now()
			}
		}
		return err
	}) != nil {
		return fault.New(fault.ErrInvalid, "the ready command did not succeed in %s: %w", limit, last)
	}
	return nil
}

// The SDKs' stock ready commands use programs that E2B installs in every image.
var (
	stockPort    = regexp.MustCompile(`^(?:\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5}))$`)
	stockProcess = regexp.MustCompile(`^pgrep '?([\w .-]+)'? > /dev/null$`)
	stockURL     = regexp.MustCompile(`^curl -s -o /dev/null -w "%\{http_code\}" '?(http://[^' ]+)'? \| grep -q "(\d{3})"$`)
)

// These need only a shell. A socket that listens has no peer.
const (
	portScript = `for table in /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6; do
  [ -r $table ] && while read -r _ own peer _; do case $own/$peer in *:%04X/*:0000) exit 0; esac; done <$table
done; exit 1`
	processScript = `for file in /proc/[0-9]*/comm; do read -r name <$file && case $name in *'%s'*) exit 0; esac; done 2>/dev/null; exit 1`
)

// readyCheck returns one try of the ready command. For a stock one whose program
// the image lacks, it finds out the same in another way.
func readyCheck(ctx context.Context, m *machine.Machine, s repo.Start, log Log) func() error {
	script := func(text string) func() error {
		return func() error { return transcript.Run(ctx, guest.NewDaemon(m, ""), commandOf(s, text), nil) }
	}
	lacks := func(program string) bool {
		_, absent := errors.AsType[*transcript.Failure](script("command -v " + program)())
		if absent {
			log.printf("The image has no %s, so the node checks without it", program)
		}
		return absent
	}
	if match := stockPort.FindStringSubmatch(s.Ready); match != nil && lacks("ss") {
		port, _ := strconv.Atoi(match[1] + match[2])
		return script(fmt.Sprintf(portScript, port))
	}
	if match := stockProcess.FindStringSubmatch(s.Ready); match != nil && lacks("pgrep") {
		return script(fmt.Sprintf(processScript, match[1]))
	}
	if match := stockURL.FindStringSubmatch(s.Ready); match != nil && inGuest(match[1]) && lacks("curl") {
		return func() error { return expectStatus(ctx, m, match[1], match[2]) }
	}
	return script(s.Ready)
}

func inGuest(address string) bool {
	u, err := url.Parse(address)
	return err == nil && strings.Contains(" localhost 127.0.0.1 0.0.0.0 ::1 ", " "+u.Hostname()+" ")
}

func expectStatus(ctx context.Context, m *machine.Machine, address, status string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	req.Close = true // no connection stays open into the capture
	resp, err := m.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if strconv.Itoa(resp.StatusCode) != status {
		return fmt.Errorf("%s answered with status %d", address, resp.StatusCode)
	}
	return nil
}
