package runtime

import (
	"errors"
	"strings"

	"aenv/runtime/internal/vmm"
)

// ErrGuestExit marks the end of a VMM whose guest rebooted, panicked or powered
// off. It rests on what the VMM says, never on the console.
var ErrGuestExit = errors.New("the guest ended itself")

// WithoutConsole returns an error's text without what it quotes of a console, which a guest has written.
func WithoutConsole(err error) string {
	quote, _ := errors.AsType[vmm.Quote](err)
	return strings.ReplaceAll(err.Error(), string(quote), "")
}
