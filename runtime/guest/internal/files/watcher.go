package files

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"aenv/runtime/guest/internal/account"
	pb "aenv/runtime/guest/internal/api/filesystempb"
)

// maxPending bounds the changes that a watcher holds for its client.
const maxPending = 65536

const watchMask = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVE |
	unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK

var errOverflow = connect.NewError(connect.CodeAborted, errors.New("changes came faster than they were read, and some were lost; watch again"))

// watcher collects the changes under a directory. It drives inotify itself,
// because a poll has to include what the kernel has only just queued.
type watcher struct {
	root      string
	recursive bool
	accounts  *account.Database // nil unless changes carry entries

	file  *os.File
	raw   syscall.RawConn
	ready chan struct{} // holds a token after take has been given something

	mu      sync.Mutex
	dirs    map[int32]string // watch descriptor to path below root
	buffer  [4096]byte
	pending []*pb.Change
	err     error // final
}

func (w *watcher) start() error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return fmt.Errorf("create a watcher (see fs.inotify.max_user_instances): %w", err)
	}
	w.file, w.ready, w.dirs = os.NewFile(uintptr(fd), "inotify"), make(chan struct{}, 1), map[int32]string{}
	if w.raw, err = w.file.SyscallConn(); err == nil {
		err = w.add(fd, ".", false)
	}
	if err != nil {
		w.close()
		return err
	}
	go func() { // ends with close
		_ = w.raw.Read(func(fd uintptr) bool { return !w.drain(int(fd)) })
	}()
	return nil
}

func (w *watcher) close() { w.file.Close() }

// take returns the changes so far, or why the watcher has failed.
func (w *watcher) take() ([]*pb.Change, error) {
	_ = w.raw.Control(func(fd uintptr) { w.drain(int(fd)) })
	w.mu.Lock()
	defer w.mu.Unlock()
	changes := w.pending
	w.pending = nil
	return changes, w.err
}

// drain empties the kernel's queue, and reports whether the watcher still works.
func (w *watcher) drain(fd int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.err == nil {
		n, _ := unix.Read(fd, w.buffer[:])
		if n <= 0 {
			break
		}
		for b := w.buffer[:n]; len(b) > 0 && w.err == nil; {
			// struct inotify_event: wd, mask, cookie, len, padded name.
			wd, mask := int32(binary.NativeEndian.Uint32(b)), binary.NativeEndian.Uint32(b[4:])
			end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(b[12:])
			if err := w.handle(fd, wd, mask, unix.ByteSliceToString(b[unix.SizeofInotifyEvent:end])); err != nil {
				w.err, w.pending = classify(err), nil
			}
			b = b[end:]
		}
	}
	if len(w.pending) > 0 || w.err != nil {
		select {
		case w.ready <- struct{}{}:
		default:
		}
	}
	return w.err == nil
}

func (w *watcher) handle(fd int, wd int32, mask uint32, name string) error {
	dir, known := w.dirs[wd]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return errOverflow
	case mask&unix.IN_IGNORED != 0:
		delete(w.dirs, wd)
		return nil
	case !known || name == "" && dir != ".": // a subdirectory's parent reports on it
		return nil
	}
	path, kind := filepath.Join(dir, name), eventType(mask)
	if err := w.record(path, kind); err != nil || !w.recursive || mask&unix.IN_ISDIR == 0 {
		return err
	}
	if mask&unix.IN_MOVED_FROM != 0 {
		w.forget(fd, path)
	}
	if kind == pb.EventType_EVENT_TYPE_CREATE {
		return w.add(fd, path, mask&unix.IN_CREATE != 0)
	}
	return nil
}

func eventType(mask uint32) pb.EventType {
	switch {
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		return pb.EventType_EVENT_TYPE_CREATE
	case mask&unix.IN_MODIFY != 0:
		return pb.EventType_EVENT_TYPE_WRITE
	case mask&unix.IN_ATTRIB != 0:
		return pb.EventType_EVENT_TYPE_CHMOD
	case mask&(unix.IN_MOVED_FROM|unix.IN_MOVE_SELF) != 0:
		return pb.EventType_EVENT_TYPE_RENAME
	default:
		return pb.EventType_EVENT_TYPE_REMOVE
	}
}

func (w *watcher) record(path string, kind pb.EventType) error {
	if len(w.pending) == maxPending {
		return errOverflow
	}
	change := &pb.Change{Name: text(path), Type: kind}
	if w.accounts != nil && kind != pb.EventType_EVENT_TYPE_REMOVE && kind != pb.EventType_EVENT_TYPE_RENAME {
		change.Entry, _ = describe(w.accounts, filepath.Join(w.root, path)) // it may be gone by now
	}
	w.pending = append(w.pending, change)
	return nil
}

// add watches dir and, if recursive, all below it. A new directory may have
// been filled before its watch began, so its contents are reported as changes.
func (w *watcher) add(fd int, dir string, isNew bool) error {
	path, mask := filepath.Join(w.root, dir), uint32(watchMask)
	if dir != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	wd, err := unix.InotifyAddWatch(fd, path, mask)
	switch {
	case err != nil && dir != "." && vanished(err):
		return nil
	case errors.Is(err, unix.ENOSPC):
		return invalid("watch %s: more directories than fs.inotify.max_user_watches allows", path)
	case err != nil:
		return fmt.Errorf("watch %s: %w", path, err)
	}
	w.dirs[int32(wd)] = dir
	if !w.recursive {
		return nil
	}
	children, err := os.ReadDir(path)
	if err != nil && !vanished(err) {
		return err
	}
	for _, child := range children {
		name := filepath.Join(dir, child.Name())
		if isNew {
			if err := w.recordFound(name, child); err != nil {
				return err
			}
		}
		if child.IsDir() {
			if err := w.add(fd, name, isNew); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *watcher) recordFound(path string, found os.DirEntry) error {
	if err := w.record(path, pb.EventType_EVENT_TYPE_CREATE); err != nil {
		return err
	}
	if info, err := found.Info(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
		return w.record(path, pb.EventType_EVENT_TYPE_WRITE)
	}
	return nil
}

// forget stops watching a tree that has moved away.
func (w *watcher) forget(fd int, dir string) {
	for wd, path := range w.dirs {
		if path == dir || strings.HasPrefix(path, dir+"/") {
			_, _ = unix.InotifyRmWatch(fd, uint32(wd))
			delete(w.dirs, wd)
		}
	}
}
