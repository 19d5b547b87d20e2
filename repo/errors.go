package repo

import (
	"errors"
	"fmt"
)

// Errors are classed by what the caller does next. Any other error comes from
// the store, and trying again may help.
var (
	// ErrNotFound means that a name, manifest, hint or repository is absent.
	ErrNotFound = errors.New("not found")
	// ErrCorrupt means that stored data is damaged or has gone missing.
	ErrCorrupt = errors.New("corrupt")
	// ErrConflict means that another writer came first.
	ErrConflict = errors.New("conflict")
	// ErrInvalid means that the caller's input breaks a rule or a limit.
	ErrInvalid = errors.New("invalid")
	// ErrVersion means that a newer release wrote the data.
	ErrVersion = errors.New("unknown format version")
)

// DamageError is an ErrCorrupt that names the object.
type DamageError struct {
	Store string
	Key   string
	Cause error
}

func (e *DamageError) Error() string {
	return fmt.Sprintf("%s in %s is damaged: %v", e.Key, e.Store, e.Cause)
}

// Is matches ErrCorrupt.
func (e *DamageError) Is(target error) bool { return target == ErrCorrupt }

var errMissing = errors.New("it is missing")

// missing reports whether err is about an object that should exist and does not.
func missing(err error) bool {
	damage, ok := errors.AsType[*DamageError](err)
	return ok && errors.Is(damage.Cause, errMissing)
}

func (r *Repo) damaged(key string, cause error) error {
	return &DamageError{Store: r.String(), Key: key, Cause: cause}
}

func (r *Repo) checkVersion(key string, version int) error {
	switch {
	case version < 1:
		return r.damaged(key, errors.New("it has no format version"))
	case version > Format:
		return errorf(ErrVersion, "%s in %s has format %d, and this release reads up to %d: upgrade aenv", key, r, version, Format)
	}
	return nil
}

// classed is an error of a class whose own text stays out of the message.
type classed struct {
	class   error
	message string
}

func (e *classed) Error() string { return e.message }
func (e *classed) Unwrap() error { return e.class }

func errorf(class error, format string, args ...any) error {
	return &classed{class, fmt.Sprintf(format, args...)}
}
