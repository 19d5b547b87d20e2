package api

import "time"

// HeaderFlushed says of a file's content what FileList.Flushed does.
const HeaderFlushed = "Aenv-Flushed"

// File is a file of a snapshot. The guest has chosen all of it.
type File struct {
	Path string `json:"path"`
	// PathBytes is set if the path is not UTF-8, which JSON cannot spell.
	PathBytes  []byte    `json:"pathBytes,omitempty"`
	Type       string    `json:"type"` // file, directory, symlink, char, block, fifo or socket
	Mode       int       `json:"mode"`
	UID        uint32    `json:"uid"`
	GID        uint32    `json:"gid"`
	Size       int64     `json:"size"`
	ModifiedAt time.Time `json:"modifiedAt"`
	Target     string    `json:"target,omitempty"`
}

// FileList is a page of files.
type FileList struct {
	// Flushed is false if the guest may have had writes in its memory that its disk lacks.
	Flushed bool   `json:"flushed"`
	Files   []File `json:"files"`
}

// FileChange is a path at which two snapshots differ.
type FileChange struct {
	Path string `json:"path"`
	Kind string `json:"kind"` // added, deleted, modified, or attributes for mode and owner alone
	Old  *File  `json:"old,omitempty"`
	New  *File  `json:"new,omitempty"`
	// Patch, if asked for, is for `git apply`, with paths relative to the directory that was compared.
	Patch string `json:"patch,omitempty"`
}

// FileDiff is a page of changes.
type FileDiff struct {
	Flushed bool         `json:"flushed"` // both sides
	Changes []FileChange `json:"changes"`
}
