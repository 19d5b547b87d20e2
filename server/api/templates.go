package api

import "time"

// The states of a build.
const (
	BuildWaiting  = "waiting"  // for its recipe
	BuildBuilding = "building" // or queued
	BuildReady    = "ready"
	BuildError    = "error"
)

// The types of a step, and their arguments.
const (
	StepRun     = "RUN"     // command[, user]
	StepCopy    = "COPY"    // source or glob, destination[, owner[, octal mode]]
	StepEnv     = "ENV"     // name, value, name, value...
	StepWorkDir = "WORKDIR" // directory
	StepUser    = "USER"    // user[:group], by name or number

	// E2B has neither of these.
	StepArg  = "ARG"  // as ENV, but for the later steps alone
	StepExec = "EXEC" // a program and its arguments, run without a shell
)

// The parts of a build that are not steps. Steps are named by their number, from 1.
const (
	PhaseBase     = "base"
	PhaseFinalize = "finalize"
)

// DefaultTag is the tag that a name without one has.
const DefaultTag = "default"

// NewBuild asks for a build, and for its template if that is new.
type NewBuild struct {
	Name string   `json:"name"` // NAME or NAME:TAG
	Tags []string `json:"tags,omitempty"`
	// Alias is the old spelling of Name.
	Alias string `json:"alias,omitempty"`
	// CPUCount and MemoryMB are the size of the builder, and the default of sandboxes.
	CPUCount *int64 `json:"cpuCount,omitempty"`
	MemoryMB *int64 `json:"memoryMB,omitempty"`
	// MaxCPUCount and MaxMemoryMB bound the size of sandboxes.
	MaxCPUCount   *int64 `json:"maxCpuCount,omitempty"`
	MaxMemoryMB   *int64 `json:"maxMemoryMB,omitempty"`
	MinFreeDiskMB *int64 `json:"minFreeDiskMb,omitempty"`
}

// CreatedBuild is a build that waits for its files and its Recipe.
type CreatedBuild struct {
	TemplateID string   `json:"templateID"`
	BuildID    string   `json:"buildID"`
	Public     bool     `json:"public"`
	Names      []string `json:"names"`
	Aliases    []string `json:"aliases"`
	Tags       []string `json:"tags"`
}

// Upload says whether the node has the files of a COPY step, and where to PUT
// them, without an API key: as a tar, plain or gzipped, of paths in the context.
type Upload struct {
	Present bool   `json:"present"`
	URL     string `json:"url"`
}

// Recipe says what to build. It has one of FromImage, FromTemplate and FromDockerfile.
type Recipe struct {
	// FromDockerfile takes the place of Steps too. E2B has no such field.
	FromDockerfile *Dockerfile `json:"fromDockerfile,omitempty"`
	// Init is InitEntrypoint, InitSystemd or InitNone. E2B has no such field.
	Init string `json:"init,omitempty"`
	// IgnoreCmd keeps a Dockerfile's ENTRYPOINT and CMD from becoming the start command, and
	// IgnoreHealthCheck any HEALTHCHECK from becoming the ready command. E2B has no such fields.
	IgnoreCmd         bool `json:"ignoreCmd,omitempty"`
	IgnoreHealthCheck bool `json:"ignoreHealthCheck,omitempty"`
	// NoAccount keeps a build by Docker's rules from adding the account "user". E2B has no such field.
	NoAccount bool `json:"noAccount,omitempty"`
	// KeepOtherImages fails the build if a tag would move on from another image than FromImage,
	// under whatever tag. E2B has no such field.
	KeepOtherImages bool `json:"keepOtherImages,omitempty"`

	FromImage    string         `json:"fromImage,omitempty"`
	FromTemplate string         `json:"fromTemplate,omitempty"`
	Registry     *RegistryLogin `json:"fromImageRegistry,omitempty"`
	Steps        []Step         `json:"steps,omitempty"`
	StartCmd     string         `json:"startCmd,omitempty"`
	ReadyCmd     string         `json:"readyCmd,omitempty"`
	// Force runs every step, cached or not.
	Force bool `json:"force,omitempty"`
	// Dockerfile asks for Docker's rules where E2B's differ: a base that names no
	// user or directory runs as root in /, COPY gives files to root, and the words
	// that are expanded are a Dockerfile's, quotes and all. E2B has no such field.
	Dockerfile bool `json:"dockerfile,omitempty"`
}

// Dockerfile is a build as BuildKit defines it.
type Dockerfile struct {
	Text   string            `json:"text"`
	Name   string            `json:"fileName,omitempty"` // for messages
	Target string            `json:"targetStage,omitempty"`
	Args   map[string]string `json:"buildArgs,omitempty"`
	// Secrets are for RUN --mount=type=secret. They reach no disk, cache or log.
	Secrets map[string][]byte `json:"buildSecrets,omitempty"`
	// Context has the hash of an upload for each of ContextPaths.
	Context map[string]string `json:"contextFiles,omitempty"`
	// Image takes the place of the first FROM.
	Image string `json:"firstImage,omitempty"`
	// Pull takes every name for an image's, even if a template has it.
	Pull bool `json:"pullImages,omitempty"`
	// LoginHost is the registry that Recipe.Registry opens. It must be given if the images are in several.
	LoginHost string `json:"loginHost,omitempty"`
}

// ContextPaths are the paths and patterns that a Dockerfile reads of its context. The upload for each
// is a plain tar of what it selects, and of what links in it lead to, under their names in the context.
type ContextPaths struct {
	Paths []string `json:"contextPaths"`
}

// RegistryLogin opens FromImage's registry for one build.
type RegistryLogin struct {
	Type     string `json:"type"` // "registry"
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`
}

// Step is one instruction. The node expands variables in the values of ENV and
// ARG, in WORKDIR and USER, and in the destination and owner of COPY.
type Step struct {
	Type string   `json:"type"`
	Args []string `json:"args"`
	// FilesHash names the upload of a COPY, in lowercase hex. It must change with the files.
	FilesHash string `json:"filesHash,omitempty"`
	// Force runs this step and all later ones, cached or not.
	Force bool `json:"force,omitempty"`
}

// BuildStatus is a build's state and a page of its log.
type BuildStatus struct {
	TemplateID string          `json:"templateID"`
	BuildID    string          `json:"buildID"`
	Status     string          `json:"status"`
	Logs       []string        `json:"logs"` // obsolete and empty, but the SDKs require it
	LogEntries []BuildLogEntry `json:"logEntries"`
	Reason     *BuildFailure   `json:"reason,omitempty"`
}

// BuildLogEntry is one line of a build's log.
type BuildLogEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"` // "debug", "info", "warn" or "error"
	Message   string    `json:"message"`
	Step      string    `json:"step,omitempty"`
}

// BuildLogs is a page of a build's log.
type BuildLogs struct {
	Logs []BuildLogEntry `json:"logs"`
}

// BuildFailure says why a build failed.
type BuildFailure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"` // PhaseBase, a step's number or a Dockerfile's line, or PhaseFinalize
}

func (f *BuildFailure) Error() string { return f.Message }

// Build describes a build.
type Build struct {
	BuildID     string    `json:"buildID"`
	Status      string    `json:"status"`
	CreatedAt   time.Time `json:"createdAt"`
	UpdatedAt   time.Time `json:"updatedAt"`
	FinishedAt  time.Time `json:"finishedAt,omitzero"`
	CPUCount    int       `json:"cpuCount"`
	MemoryMB    int       `json:"memoryMB"`
	MaxCPUCount int       `json:"maxCpuCount,omitempty"`
	MaxMemoryMB int       `json:"maxMemoryMB,omitempty"`
	DiskSizeMB  int64     `json:"diskSizeMB,omitempty"`
	EnvdVersion string    `json:"envdVersion"`
	// Tags are those that point at it.
	Tags []string `json:"tags"`
}

// Template describes a template. Its ID is its name. BuildID and the sizes are
// those of the default tag, or without one of the latest tag.
type Template struct {
	TemplateID  string    `json:"templateID"`
	Names       []string  `json:"names"`
	Aliases     []string  `json:"aliases"`
	Public      bool      `json:"public"`
	IsDefault   bool      `json:"isDefault"` // true for "base"
	CreatedAt   time.Time `json:"createdAt"`
	UpdatedAt   time.Time `json:"updatedAt"`
	BuildID     string    `json:"buildID"`
	BuildStatus string    `json:"buildStatus"` // of the latest build
	BuildCount  int       `json:"buildCount"`
	CPUCount    int       `json:"cpuCount"`
	MemoryMB    int       `json:"memoryMB"`
	DiskSizeMB  int64     `json:"diskSizeMB"`
	EnvdVersion string    `json:"envdVersion"`
	// DefaultBuild and Builds are left out of listings.
	DefaultBuild *Build  `json:"defaultBuild,omitempty"`
	Builds       []Build `json:"builds,omitzero"`

	// The node does not track these, but the SDKs require them.
	CreatedBy     *struct{}  `json:"createdBy"`
	LastSpawnedAt *time.Time `json:"lastSpawnedAt"`
	SpawnCount    int        `json:"spawnCount"`
}

// TemplateAlias says that a template exists.
type TemplateAlias struct {
	TemplateID string `json:"templateID"`
	Public     bool   `json:"public"`
}

// TemplateUpdate changes a template.
type TemplateUpdate struct {
	Public *bool `json:"public,omitempty"`
}

// TemplateNames answers a TemplateUpdate.
type TemplateNames struct {
	Names []string `json:"names"`
}

// Tag names one build of a template.
type Tag struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
}

// NewTags asks that tags point where Target, NAME:TAG or NAME:BUILDID, does.
type NewTags struct {
	Target string   `json:"target"`
	Tags   []string `json:"tags"`
	// Name is the template that gets the tags, if it is not the target's. E2B has no such field.
	Name string `json:"name,omitempty"`
}

// AssignedTags answers NewTags.
type AssignedTags struct {
	BuildID string   `json:"buildID"`
	Tags    []string `json:"tags"`
}

// RemoveTags asks that tags of a template go.
type RemoveTags struct {
	Name string   `json:"name"`
	Tags []string `json:"tags"`
}
