package docker

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"maps"
	"net/http"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"

	"aenv/server/api"
)

// metadataName is the key of a sandbox's metadata that has its container's name. The labels are the rest.
const metadataName = "docker.name"

const (
	leastMemoryMiB = 128
	leastRetention = 3600 // seconds, which the node asks of a paused sandbox
)

var containerName = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9_.-]+$`)

func newID() string {
	sum := sha256.Sum256([]byte(rand.Text()))
	return hex.EncodeToString(sum[:])
}

func (c call) create() error {
	s := state{Version: stateVersion, ID: newID(), Created: time.Now().UTC(), Status: container.StateCreated}
	request := container.CreateRequest{Config: &s.Config, HostConfig: &s.Host}
	var fields map[string]any
	err := c.decode(&request, &fields)
	if s.Name = cmp.Or(strings.TrimPrefix(c.query("name"), "/"), "aenv_"+s.ID[:12]); !containerName.MatchString(s.Name) {
		return invalid("Invalid container name (%.200s), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed", s.Name)
	} else if err := cmp.Or(err, c.checkPlatform()); err != nil {
		return err
	} else if s.Image, _, err = c.findImage(s.Config.Image); err != nil {
		return err
	}
	inherit(&s.Config, s.Image)
	if err := checkSettings(s, fields); err != nil {
		return err
	} else if err := c.claim(s.Name); err != nil {
		return err
	}
	if s.Sandbox, err = c.Node.Create(c.r.Context(), c.sandboxFor(s)); err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.names, s.Name)
		return err
	}
	b := c.newBox(s)
	if err := errors.Join(os.WriteFile(b.path+logSuffix, nil, 0o600), b.change(func(*state) {})); err != nil {
		_ = b.remove(true) // which misses the files
		return err
	}
	return c.answer(http.StatusCreated, container.CreateResponse{ID: s.ID, Warnings: []string{}})
}

func (e *Endpoint) claim(name string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, taken := e.names[name]; taken {
		return conflict("Conflict. The container name %q is already in use. You have to remove that container to be able to reuse that name.", "/"+name)
	}
	e.names[name] = nil
	return nil
}

// inherit fills in what the image says, by Docker's rules.
func inherit(c *container.Config, image api.Image) {
	c.User, c.WorkingDir, c.Env = cmp.Or(c.User, image.User), cmp.Or(c.WorkingDir, image.WorkDir), overlay(image.Env, c.Env)
	if len(c.Entrypoint) == 0 && len(c.Cmd) == 0 {
		c.Cmd = image.Cmd
	}
	if c.Entrypoint == nil {
		c.Entrypoint = image.Entrypoint
	} else if slices.Equal(c.Entrypoint, []string{""}) {
		c.Entrypoint = []string{}
	}
}

// overlay returns the variables of both, of which the later win. A name without a value changes nothing.
func overlay(earlier, later []string) []string {
	all := []string{}
	for _, pair := range slices.Concat(earlier, later) {
		if name, _, set := strings.Cut(pair, "="); set {
			all = append(slices.DeleteFunc(all, func(old string) bool { return strings.HasPrefix(old, name+"=") }), pair)
		}
	}
	return all
}

func variables(pairs []string) map[string]string {
	env := map[string]string{}
	for _, pair := range pairs {
		if name, value, set := strings.Cut(pair, "="); set {
			env[name] = value
		}
	}
	return env
}

func (s state) argv() []string { return slices.Concat(s.Config.Entrypoint, s.Config.Cmd) }
func (s state) user() string   { return cmp.Or(s.Config.User, "root") }
func (s state) dir() string    { return path.Join("/", s.Config.WorkingDir) }

// memoryMiB is zero if the container has no ceiling.
func (s state) memoryMiB() int64 {
	if s.Host.Memory <= 0 {
		return 0
	}
	return max(leastMemoryMiB, (s.Host.Memory+1<<20-1)>>20)
}

func (e *Endpoint) sandboxFor(s state) api.NewSandbox {
	const billion, usualPeriod = 1_000_000_000, 100_000
	unlessZero := func(n int64) *int64 {
		if n <= 0 {
			return nil
		}
		return &n
	}
	period := cmp.Or(s.Host.CPUPeriod, usualPeriod)
	request := api.NewSandbox{
		TemplateID: s.Image.Name, Metadata: map[string]string{metadataName: s.Name},
		CPUCount: unlessZero(cmp.Or((s.Host.NanoCPUs+billion-1)/billion, (s.Host.CPUQuota+period-1)/period)), MemoryMB: unlessZero(s.memoryMiB()),
		Timeout: e.lease(), AutoPause: new(false), PausedRetention: new(max(*e.lease(), leastRetention)), IdlePause: new(int64(e.Idle.Seconds())),
		Network: &api.Network{AllowPublicTraffic: new(false)},
	}
	if maps.Copy(request.Metadata, s.Config.Labels); s.Config.NetworkDisabled || s.Host.NetworkMode.IsNone() {
		request.AllowInternetAccess = new(false)
	}
	return request
}
