package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"os"
	"path"
	"regexp"
	"strings"
)

// peekBytes holds the first headers of any archive.
const peekBytes = 64 << 10

// archiveName matches what Docker, Podman, BuildKit, containerd, skopeo and crane put at the top of an image's archive.
var archiveName = regexp.MustCompile(`^(blobs|ingest|oci-layout|index\.json|manifest\.json|repositories|(sha256:)?[0-9a-f]{64}(\.json|\.tar|\.tar\.gz)?)$`)

func topOf(member string) string {
	top, _, _ := strings.Cut(path.Clean("/" + member)[1:], "/")
	return top
}

// beginsAsArchive looks at a tar's first name, and consumes nothing.
func beginsAsArchive(plain *bufio.Reader) bool {
	head, _ := plain.Peek(peekBytes) // the next reader meets the same error
	for tr := tar.NewReader(bytes.NewReader(head)); ; {
		h, err := tr.Next()
		if err != nil {
			return false
		} else if top := topOf(h.Name); top != "" && h.Typeflag != tar.TypeXGlobalHeader {
			return archiveName.MatchString(top)
		}
	}
}

// mayBeArchive is beginsAsArchive for a file that may be compressed, or no tar at all.
func mayBeArchive(file string) bool {
	if !isRegular(file) {
		return false
	}
	f, err := os.Open(file)
	if err != nil {
		return false
	}
	defer f.Close()
	plain, err := decompress(f)
	if err != nil {
		return false
	}
	defer plain.Close()
	return beginsAsArchive(bufio.NewReaderSize(plain, peekBytes))
}

func isRegular(file string) bool {
	info, err := os.Stat(file)
	return err == nil && info.Mode().IsRegular()
}

// isImage tells an image's archive from files that only begin like one.
func (a *archive) isImage() bool {
	for member := range a.files {
		if !archiveName.MatchString(topOf(member)) {
			return false
		}
	}
	var saved []struct{ Config string }
	_, err := a.decode("manifest.json", &saved)
	return err == nil && len(saved) > 0 && saved[0].Config != "" || a.files["oci-layout"] != nil
}
