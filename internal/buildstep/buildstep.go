// Package buildstep is what a node asks of a builder's guest: one instruction of a Dockerfile.
package buildstep

const (
	// Program does the Request on its standard input. It is the guest's own daemon.
	Program = "/proc/1/exe"
	// Root is where a builder has the disk that steps change.
	Root = "/mnt/stage"
)

// Request is a step, with all that its result does not depend on.
type Request struct {
	Step
	// Inputs are the directories that a Source refers to.
	Inputs  []string
	Secrets map[string][]byte
	Proxy   []string // variables
	Roots   []byte   // the certificates that downloads trust
	// FetchOnly does the step's downloads and no more. The last line printed then sums them up.
	FetchOnly bool
}

// Step changes Root. Its parts are done in this order.
type Step struct {
	Actions   []Action `json:",omitempty"`
	Run       *Run     `json:",omitempty"`
	Sudoer    string   `json:",omitempty"` // an account to add
	FreeBytes int64    `json:",omitempty"` // that the disk must have
}

// Source is a tree to read. The zero one is empty.
type Source struct {
	Input    int       `json:",omitempty"` // among Request.Inputs, from 1
	Actions  []Action  `json:",omitempty"` // that make it from nothing
	Download *Download `json:",omitempty"`
}

// Download is a tree of one file.
type Download struct{ URL, Name, Checksum string }

// Action makes Path: as a copy, else as a directory, else as a file that holds Data.
type Action struct {
	Path        string
	Copy        *Copy  `json:",omitempty"`
	Directory   bool   `json:",omitempty"`
	Data        []byte `json:",omitempty"`
	User, Group string `json:",omitempty"` // names or numbers; without them a copy keeps its owners
	Mode        int    // -1 keeps a copy's
}

// Copy is one source of a COPY or an ADD.
type Copy struct {
	From             Source
	Path             string
	Include, Exclude []string `json:",omitempty"`
	Required         []string `json:",omitempty"`
	ModeChange       string   `json:",omitempty"` // such as u+x
	// Pattern says that Path may hold wildcards, that a link at it is followed, and that a directory stands for its contents.
	Pattern, Unpack bool `json:",omitempty"`
}

// Run is a command in a container, whose processes end with it.
type Run struct {
	Args, Env []string
	Dir, User string
	NoNetwork bool    `json:",omitempty"`
	Mounts    []Mount `json:",omitempty"`
}

// The kinds of a Mount.
const (
	Bind      = "bind"
	Cache     = "cache"
	Tmpfs     = "tmpfs"
	Secret    = "secret"
	SecretEnv = "secret variable" // whose name is the Target
)

// Mount is something that a Run sees, and that is no part of its result.
type Mount struct {
	Kind, Target string
	From         Source
	Path         string // in From
	ID           string // of a cache or a secret
	ReadOnly     bool
	Size         int64 // of a tmpfs
	// These are a secret's.
	UID, GID, Mode int
	Optional       bool
}

// Downloads lists what the step fetches.
func (s Step) Downloads() (all []Download) {
	for _, a := range s.Actions {
		if a.Copy != nil && a.Copy.From.Download != nil {
			all = append(all, *a.Copy.From.Download)
		}
	}
	return all
}
