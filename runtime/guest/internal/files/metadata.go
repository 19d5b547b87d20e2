package files

import (
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	headerPrefix = "x-metadata-"
	xattrPrefix  = "user.e2b."
	maxXattrName = 255
	// ext4 keeps a file's attributes in one 4 KiB block, where each costs up to
	// xattrOverhead bytes beyond its key and value.
	maxMetadata   = 4000
	xattrOverhead = 26
)

func parseMetadata(header http.Header) (map[string]string, error) {
	metadata, size := map[string]string{}, 0
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), headerPrefix)
		if !ok {
			continue
		}
		if limit := maxXattrName - len(xattrPrefix); key == "" || len(key) > limit {
			return nil, invalid("metadata key %q must have 1 to %d characters", key, limit)
		}
		if strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, invalid("the value of metadata key %q is not printable ASCII", key)
		}
		metadata[key] = values[0]
		size += len(key) + len(values[0]) + xattrOverhead
	}
	if size > maxMetadata {
		return nil, invalid("metadata of %d bytes, counting %d for each key, exceeds the limit of %d", size, xattrOverhead, maxMetadata)
	}
	return metadata, nil
}

// readMetadata returns what it can read: not every file system has attributes.
func readMetadata(path string) map[string]string {
	var metadata map[string]string
	for _, key := range metadataKeys(path) {
		value, err := sized(func(b []byte) (int, error) { return unix.Getxattr(path, xattrPrefix+key, b) })
		if err != nil {
			continue
		}
		if metadata == nil {
			metadata = map[string]string{}
		}
		metadata[text(key)] = text(value)
	}
	return metadata
}

// replaceMetadata leaves path with exactly this metadata.
func replaceMetadata(path string, metadata map[string]string) error {
	for _, key := range metadataKeys(path) {
		if err := unix.Removexattr(path, xattrPrefix+key); err != nil {
			return fmt.Errorf("remove metadata %q from %s: %w", key, path, err)
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, xattrPrefix+key, []byte(value), 0); err != nil {
			return fmt.Errorf("set metadata %q on %s: %w", key, path, err)
		}
	}
	return nil
}

func metadataKeys(path string) (keys []string) {
	names, _ := sized(func(b []byte) (int, error) { return unix.Listxattr(path, b) })
	for name := range strings.SplitSeq(names, "\x00") {
		if key, ok := strings.CutPrefix(name, xattrPrefix); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

// sized makes an xattr call once for the size and once for the bytes.
func sized(call func([]byte) (int, error)) (string, error) {
	n, err := call(nil)
	if err != nil || n == 0 {
		return "", err
	}
	b := make([]byte, n)
	if n, err = call(b); err != nil {
		return "", err
	}
	return string(b[:n]), nil
}
