package api

import (
	"strings"
	"time"

	"github.com/distribution/reference"
)

// Image is what one name stands for: a template's tag, a snapshot, or an image that was started by its name.
type Image struct {
	Name string `json:"name"`
	// Digest is its manifest's, which all names of one content share.
	Digest    string    `json:"digest"`
	CreatedAt time.Time `json:"createdAt"`
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	// The size of its sandboxes, unless they ask for another.
	CPUCount   int   `json:"cpuCount"`
	MemoryMB   int   `json:"memoryMB"`
	DiskSizeMB int64 `json:"diskSizeMB"`

	Architecture string   `json:"architecture"`
	Env          []string `json:"env,omitempty"`
	User         string   `json:"user,omitempty"`
	WorkDir      string   `json:"workDir,omitempty"`
	Entrypoint   []string `json:"entrypoint,omitempty"`
	Cmd          []string `json:"cmd,omitempty"`
}

// WholeName spells an image's name with its registry, and with its digest or else its tag:
// docker.io/library/python:latest for python. A template of that name stands for the image.
func WholeName(image string) (string, error) {
	named, err := reference.ParseDockerRef(strings.TrimPrefix(image, "docker://"))
	if err != nil {
		return "", err
	}
	return named.String(), nil
}

// SplitName parts a name into its template and its tag, which is empty if it has none.
func SplitName(name string) (template, tag string) {
	last := strings.LastIndexByte(name, '/') + 1
	base, tag, _ := strings.Cut(name[last:], ":")
	if tag == "" {
		return name, ""
	}
	return name[:last] + base, tag
}
