package api

import "time"

// Metric is one sample of a sandbox, as its guest reports it. Sizes are in bytes.
type Metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"` // of all its CPUs, since the sample before
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
	// Host is the node's own measurement.
	Host Footprint `json:"host"`
}

// SandboxMetrics holds the latest sample of several sandboxes, by ID.
type SandboxMetrics struct {
	Sandboxes map[string]Metric `json:"sandboxes"`
}

// SandboxLogEntry is one event in a sandbox's life.
type SandboxLogEntry struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"` // "debug", "info", "warn" or "error"
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

// SandboxLogs is the answer of the /v2 route.
type SandboxLogs struct {
	Logs []SandboxLogEntry `json:"logs"`
}

// SandboxLogsV1 is the answer of the old route, which has each event twice.
type SandboxLogsV1 struct {
	Logs       []SandboxLogLine  `json:"logs"`
	LogEntries []SandboxLogEntry `json:"logEntries"`
}

// SandboxLogLine is an event as JSON text.
type SandboxLogLine struct {
	Timestamp time.Time `json:"timestamp"`
	Line      string    `json:"line"`
}

// Node describes a node, with AgentENV's field names.
type Node struct {
	ID string `json:"id"`
	// ServiceInstanceID changes at each start, and ClusterID is the repository's.
	ServiceInstanceID string      `json:"serviceInstanceID"`
	ClusterID         string      `json:"clusterID"`
	Status            string      `json:"status"`            // "ready" or "draining"
	Address           string      `json:"address,omitempty"` // in its cluster
	Version           string      `json:"version"`
	Commit            string      `json:"commit"`
	Runtime           string      `json:"runtime"`
	MachineInfo       MachineInfo `json:"machineInfo"`
	Metrics           NodeMetrics `json:"metrics"`
	SandboxCount      int         `json:"sandboxCount"` // running
	StartingCount     int64       `json:"sandboxStartingCount"`
	PausedCount       int         `json:"sandboxPausedCount"`
	CreateSuccesses   int64       `json:"createSuccesses"`
	CreateFails       int64       `json:"createFails"`
	// CachedBuilds is always empty, since the cache holds chunks and not builds.
	CachedBuilds []string     `json:"cachedBuilds"`
	Capacity     NodeCapacity `json:"capacity"`
}

// NodeCapacity counts what waits to start, and what is kept ready for that.
type NodeCapacity struct {
	WaitingStarts  int `json:"waitingStarts"`
	SpareVMMs      int `json:"spareVMMs"`
	ReadySandboxes int `json:"readySandboxes"`
}

// MachineInfo describes a node's CPU.
type MachineInfo struct {
	CPUFamily       string `json:"cpuFamily"`
	CPUModel        string `json:"cpuModel"`
	CPUModelName    string `json:"cpuModelName"`
	CPUArchitecture string `json:"cpuArchitecture"`
}

// NodeMetrics is what a node has, uses, and has promised to its sandboxes.
type NodeMetrics struct {
	CPUCount                   int        `json:"cpuCount"`
	CPUPercent                 int        `json:"cpuPercent"` // since the request before
	MemoryTotalBytes           int64      `json:"memoryTotalBytes"`
	MemoryUsedBytes            int64      `json:"memoryUsedBytes"`
	AllocatedCPU               int        `json:"allocatedCPU"`
	AllocatedMemoryBytes       int64      `json:"allocatedMemoryBytes"`
	PausedAllocatedCPU         int        `json:"pausedAllocatedCPU"`
	PausedAllocatedMemoryBytes int64      `json:"pausedAllocatedMemoryBytes"`
	Disks                      []NodeDisk `json:"disks"`
}

// NodeDisk is a file system that a node writes to.
type NodeDisk struct {
	MountPoint     string `json:"mountPoint"`
	Device         string `json:"device"`
	FilesystemType string `json:"filesystemType"`
	UsedBytes      int64  `json:"usedBytes"`
	TotalBytes     int64  `json:"totalBytes"`
}
