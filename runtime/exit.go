package runtime

import "errors"

// ErrGuestExit marks the end of a VMM whose guest rebooted, panicked or powered
// off. It rests on what the VMM says, never on the console.
var ErrGuestExit = errors.New("the guest ended itself")
