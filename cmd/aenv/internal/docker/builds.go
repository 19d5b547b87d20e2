package docker

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/go-archive"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/jsonstream"
	"github.com/moby/moby/api/types/registry"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/internal/textfile"
	"aenv/server/api"
)

// hubLogin is where clients keep their login to Docker Hub.
const hubLogin = "https://index.docker.io/v1/"

var errBuildKit = refuse(http.StatusNotImplemented, "this endpoint has no BuildKit sessions: set DOCKER_BUILDKIT=0 and use `docker build`, which takes all of a Dockerfile here")

// make builds a template that leaves no CMD running and has no account of ours, as an image would. files may be nil.
func (c call) make(name string, recipe api.Recipe, files *buildcontext.Context, show func(api.BuildLogEntry)) (api.Image, error) {
	ctx := c.r.Context()
	recipe.Dockerfile, recipe.NoAccount, recipe.IgnoreCmd = true, true, true
	build, err := c.Node.CreateBuild(ctx, api.NewBuild{Name: name})
	if err == nil && files != nil {
		err = files.Send(ctx, c.Node, build, recipe)
	}
	if err == nil {
		err = c.Node.StartBuild(ctx, build.TemplateID, build.BuildID, recipe)
	}
	if err == nil {
		err = c.Node.WaitBuild(ctx, build.TemplateID, build.BuildID, show)
	}
	if err != nil {
		if strings.HasPrefix(name, untagged) {
			_ = c.Node.DeleteTemplate(context.WithoutCancel(ctx), name) // which stops the build, if there is one
		}
		return api.Image{}, err
	}
	made, err := c.Node.Image(ctx, name)
	c.note(made)
	return made, err
}

// fail ends a stream of messages that has begun.
func (c call) fail(err error) error {
	return c.write(struct {
		jsonstream.Message
		Text string `json:"error"` // which docker-py reads
	}{jsonstream.Message{Error: &jsonstream.Error{Message: messageOf(err)}}, messageOf(err)})
}

// header decodes one that holds JSON, and leaves the target alone if it does not, as Docker does.
func (c call) header(name string, target any) {
	text, _ := base64.RawURLEncoding.DecodeString(strings.TrimRight(c.r.Header.Get(name), "="))
	_ = json.Unmarshal(text, target)
}

func loginOf(auth registry.AuthConfig) *api.RegistryLogin {
	if auth.Username == "" || auth.Password == "" {
		return nil
	}
	return &api.RegistryLogin{Type: "registry", Username: auth.Username, Password: auth.Password}
}

// pull answers only once the registry has, since docker-py overlooks a failure after that.
func (c call) pull() error {
	if c.query("fromSrc") != "" {
		return refuse(http.StatusNotImplemented, "docker import is not supported: use aenv-repo import")
	}
	whole, err := wholeName(c.query("fromImage"), c.query("tag"))
	if err := cmp.Or(err, c.checkPlatform()); err != nil {
		return err
	}
	var auth registry.AuthConfig
	c.header("X-Registry-Auth", &auth)
	c.w.Header().Set("Content-Type", "application/json")
	begun := false
	_, err = c.make(whole, api.Recipe{FromImage: whole, Registry: loginOf(auth)}, nil, func(e api.BuildLogEntry) {
		if e.Level == "info" && !strings.HasPrefix(e.Message, "[base] FROM") {
			begun, _ = true, c.write(jsonstream.Message{Status: e.Message})
		}
	})
	failure, failed := errors.AsType[*api.BuildFailure](err)
	switch {
	case err == nil:
		return c.write(jsonstream.Message{Status: "Status: Downloaded newer image for " + whole})
	case begun:
		return c.fail(err)
	case failed && failure.Step == api.PhaseBase:
		return refuse(http.StatusNotFound, "the repository does not exist, or cannot be read: %v", err)
	}
	return err
}

// buildOptions take effect, or ask for what is always so.
var buildOptions = strings.Fields("t dockerfile buildargs target nocache pull platform q rm forcerm version networkmode")

func (c call) build() error {
	for name := range c.r.URL.Query() {
		if c.flag(name) && !slices.Contains(buildOptions, name) && !slices.Contains([]string{"null", "[]", "{}"}, c.query(name)) {
			return invalid("the build option %.40s is not supported", name)
		}
	}
	if c.query("version") == "2" {
		return errBuildKit
	} else if mode := c.query("networkmode"); !slices.Contains([]string{"", "default", "bridge"}, mode) {
		return invalid("the network %.40q is not supported: a step reaches what any sandbox may, or with RUN --network=none nothing", mode)
	}
	file := &api.Dockerfile{Name: cmp.Or(c.query("dockerfile"), "Dockerfile"), Target: c.query("target"), Pull: c.flag("pull")}
	var args map[string]*string
	if err := json.Unmarshal([]byte(cmp.Or(c.query("buildargs"), "null")), &args); err != nil {
		return invalid("buildargs: %v", err)
	}
	file.Args = map[string]string{}
	for name, value := range args {
		if value != nil {
			file.Args[name] = *value
		}
	}
	names, err := wholeNames(c.r.URL.Query()["t"])
	if err := cmp.Or(err, c.checkPlatform()); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "aenv-docker-")
	if err != nil {
		return err
	}
	defer removeAll(dir)
	files, err := c.unpackContext(filepath.Join(dir, "context"), file)
	if err != nil {
		return err
	}
	c.w.Header().Set("Content-Type", "application/json")
	say := func(line string) {
		if !c.flag("q") {
			_ = c.write(jsonstream.Message{Stream: line + "\n"})
		}
	}
	recipe := api.Recipe{FromDockerfile: file, Force: c.flag("nocache"), Registry: c.loginFor(file)}
	made, err := c.make(untagged+newID()[:12], recipe, files, func(e api.BuildLogEntry) { say(e.Message) })
	if err == nil {
		err = c.name(made, names...)
	}
	if err != nil {
		return c.fail(err)
	}
	_ = c.write(jsonstream.Message{Aux: new(json.RawMessage(`{"ID":"` + made.Digest + `"}`))})
	if say(fmt.Sprintf("Successfully built %.12s", strings.TrimPrefix(made.Digest, "sha256:"))); c.flag("q") {
		return c.write(jsonstream.Message{Stream: made.Digest + "\n"})
	}
	return nil
}

func wholeNames(names []string) (whole []string, _ error) {
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == "" }) {
		one, err := wholeName(name, "")
		if err != nil {
			return nil, err
		}
		whole = append(whole, one)
	}
	return whole, nil
}

// unpackContext also reads the file's text.
func (c call) unpackContext(dir string, file *api.Dockerfile) (_ *buildcontext.Context, err error) {
	if err := errors.Join(os.Mkdir(dir, 0o700), archive.Untar(c.r.Body, dir, &archive.TarOptions{NoLchown: true, BestEffortXattrs: true})); err != nil {
		return nil, invalid("the build's context: %v", err)
	}
	path := filepath.Join(dir, filepath.Join("/", file.Name))
	if file.Text, err = textfile.Read(path); err != nil {
		return nil, invalid("Cannot locate specified Dockerfile: %.200s: %v", file.Name, errors.Unwrap(err))
	}
	return buildcontext.Open(dir, path)
}

// removeAll also removes the directories that came read-only.
func removeAll(dir string) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700) //nolint:gosec // A directory.
		}
		return nil
	})
	os.RemoveAll(dir)
}

// loginFor picks, of the client's logins, that of a registry which the file names, or else Docker Hub's.
func (c call) loginFor(file *api.Dockerfile) *api.RegistryLogin {
	var logins map[string]registry.AuthConfig
	c.header("X-Registry-Config", &logins)
	named := file.Text + strings.Join(slices.Collect(maps.Values(file.Args)), " ")
	for _, address := range slices.Sorted(maps.Keys(logins)) {
		host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
		if login := loginOf(logins[address]); login != nil && host != "" && strings.Contains(named, host+"/") {
			file.LoginHost = host
			return login
		}
	}
	file.LoginHost = "docker.io"
	return loginOf(logins[hubLogin])
}

// commit builds on a snapshot of the container's disk, since its changes are a Dockerfile's lines.
func (c call) commit() error {
	var config container.Config
	b, err := c.find(c.query("container"))
	if err := cmp.Or(err, c.decode(&config)); err != nil {
		return err
	}
	defer b.use()()
	var names []string
	if c.query("repo") != "" {
		whole, err := wholeName(c.query("repo"), c.query("tag"))
		if names = append(names, whole); err != nil {
			return err
		}
	}
	ctx, s, disk := c.r.Context(), b.now(), untagged+newID()[:12]
	if err := b.withFiles(func() error {
		_, err := c.Node.Snapshot(ctx, s.Sandbox.SandboxID, api.NewSnapshot{Name: disk, Memory: new(false), Retention: c.lease()})
		return err
	}); err != nil {
		return err
	}
	defer func() { b.complain("remove a snapshot", c.Node.DeleteTemplate(context.WithoutCancel(ctx), disk)) }()
	own := s.Config
	inherit(&config, api.Image{Env: own.Env, User: own.User, WorkDir: own.WorkingDir, Entrypoint: own.Entrypoint, Cmd: own.Cmd})
	file := restate(disk, s.Image, config)
	file.Text += strings.Join(c.r.URL.Query()["changes"], "\n")
	made, err := c.make(untagged+newID()[:12], api.Recipe{FromDockerfile: file}, nil, nil)
	if err == nil {
		err = c.name(made, names...)
	}
	if err != nil {
		return err
	}
	return c.answer(http.StatusCreated, container.CommitResponse{ID: made.Digest})
}

// restate returns a Dockerfile that gives a disk of an image a configuration. Values pass as arguments, which need no quoting.
func restate(disk string, of api.Image, config container.Config) *api.Dockerfile {
	file := &api.Dockerfile{Name: "changes", Args: map[string]string{}}
	lines := []string{"FROM " + disk}
	pass := func(value string) string {
		name := fmt.Sprint("aenv_", len(file.Args))
		file.Args[name], lines = value, append(lines, "ARG "+name)
		return `"$` + name + `"`
	}
	for _, pair := range config.Env {
		if name, value, _ := strings.Cut(pair, "="); !slices.Contains(of.Env, pair) {
			line := "ENV " + pass(name) + "=" + pass(value)
			lines = append(lines, line)
		}
	}
	if config.WorkingDir != of.WorkDir {
		line := "WORKDIR " + pass(config.WorkingDir)
		lines = append(lines, line)
	}
	user := "USER " + pass(cmp.Or(config.User, "root"))
	entrypoint, _ := json.Marshal(append([]string{}, config.Entrypoint...)) // strings cannot fail
	cmd, _ := json.Marshal(append([]string{}, config.Cmd...))
	file.Text = strings.Join(append(lines, user, "ENTRYPOINT "+string(entrypoint), "CMD "+string(cmd), ""), "\n")
	return file
}
