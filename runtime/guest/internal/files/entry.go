package files

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"google.golang.org/protobuf/types/known/timestamppb"

	"aenv/runtime/guest/internal/account"
	pb "aenv/runtime/guest/internal/api/filesystempb"
)

// describe reports on path. A link has the type and mode of its target.
func describe(accounts *account.Database, path string) (*pb.Entry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	st := info.Sys().(*syscall.Stat_t)
	entry := &pb.Entry{
		Name:        text(info.Name()),
		Path:        text(path),
		Size:        info.Size(),
		Permissions: permissions(st.Mode),
		Owner:       text(accounts.UserName(st.Uid)),
		Group:       text(accounts.GroupName(st.Gid)),
		Metadata:    readMetadata(path),
		IsSymlink:   info.Mode()&fs.ModeSymlink != 0,
	}
	if modified := timestamppb.New(info.ModTime()); modified.IsValid() {
		entry.ModifiedTime = modified
	}
	if entry.IsSymlink {
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			target, _ = os.Readlink(path)
		}
		entry.SymlinkTarget = new(text(target))
		if followed, err := os.Stat(path); err == nil {
			info = followed
		}
	}
	entry.Mode = uint32(info.Mode().Perm())
	switch info.Mode().Type() {
	case 0:
		entry.Type = pb.FileType_FILE_TYPE_FILE
	case fs.ModeDir:
		entry.Type = pb.FileType_FILE_TYPE_DIRECTORY
	case fs.ModeSymlink:
		entry.Type = pb.FileType_FILE_TYPE_SYMLINK
	}
	return entry, nil
}

// permissions formats a mode as ls does.
func permissions(mode uint32) string {
	const kinds = "?pc?d?b?-?l?s???" // by the S_IFMT bits
	b := []byte("?rwxrwxrwx")
	b[0] = kinds[mode>>12&15]
	for i := 1; i <= 9; i++ {
		if mode&(0o1000>>i) == 0 {
			b[i] = '-'
		}
	}
	for i, letters := range []string{"sS", "sS", "tT"} {
		switch at := 3 + 3*i; {
		case mode&(syscall.S_ISUID>>i) == 0:
		case b[at] == 'x':
			b[at] = letters[0]
		default:
			b[at] = letters[1]
		}
	}
	return string(b)
}

// text makes a name fit for protobuf, which refuses a whole reply over one
// invalid byte.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
