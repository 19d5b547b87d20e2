package files

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"syscall"

	"connectrpc.com/connect"
)

var errnoCodes = map[syscall.Errno]connect.Code{
	syscall.ENOENT:       connect.CodeNotFound,
	syscall.EEXIST:       connect.CodeAlreadyExists,
	syscall.ENOTEMPTY:    connect.CodeAlreadyExists,
	syscall.ENOTDIR:      connect.CodeInvalidArgument,
	syscall.EISDIR:       connect.CodeInvalidArgument,
	syscall.EINVAL:       connect.CodeInvalidArgument,
	syscall.ELOOP:        connect.CodeInvalidArgument,
	syscall.ENAMETOOLONG: connect.CodeInvalidArgument,
	syscall.ENXIO:        connect.CodeInvalidArgument,
	syscall.EXDEV:        connect.CodeInvalidArgument,
	syscall.ENOTSUP:      connect.CodeInvalidArgument,
	syscall.EACCES:       connect.CodePermissionDenied,
	syscall.EPERM:        connect.CodePermissionDenied,
	syscall.EROFS:        connect.CodePermissionDenied,
	syscall.ENOSPC:       connect.CodeResourceExhausted,
	syscall.EDQUOT:       connect.CodeResourceExhausted,
}

var statuses = map[connect.Code]int{
	connect.CodeInvalidArgument:   http.StatusBadRequest,
	connect.CodeUnauthenticated:   http.StatusUnauthorized,
	connect.CodePermissionDenied:  http.StatusForbidden,
	connect.CodeNotFound:          http.StatusNotFound,
	connect.CodeAlreadyExists:     http.StatusConflict,
	connect.CodeResourceExhausted: http.StatusInsufficientStorage,
}

// classify gives err a code, unless it has one.
func classify(err error) *connect.Error {
	if coded, ok := errors.AsType[*connect.Error](err); ok {
		return coded
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	code, ok := errnoCodes[errno]
	if !ok {
		code = connect.CodeInternal
	}
	return connect.NewError(code, errors.New(text(err.Error())))
}

// missing turns a path through a file into one that does not exist, which is
// what it means to a call that only looks.
func missing(err error) error {
	if errors.Is(err, syscall.ENOTDIR) {
		return connect.NewError(connect.CodeNotFound, err)
	}
	return err
}

func invalid(format string, args ...any) error {
	return connect.NewError(connect.CodeInvalidArgument, fmt.Errorf(format, args...))
}

// writeError answers a /files request.
func writeError(w http.ResponseWriter, err error) {
	coded := classify(err)
	status, ok := statuses[coded.Code()]
	if !ok {
		status = http.StatusInternalServerError
	}
	writeJSON(w, status, map[string]any{"code": status, "message": coded.Message()})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}
