package build

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/api"
	"aenv/server/internal/template"
)

// defaultUser is the account that the SDKs expect of every template.
const defaultUser = "user"

// openDirs lets any user install programs and keep code, as on E2B.
const openDirs = `command -v chmod >/dev/null || exit 0; chmod 777 /code; [ ! -d /usr/local ] || chmod -R a+rwX /usr/local`

// plan is a recipe with nothing left to expand. It is worked out without a guest.
type plan struct {
	Stages []stage
	Image  repo.Image
}

// stage is one step, or some work of the node's own.
type stage struct {
	Step  string // as a failure names it
	Title string
	// Force holds for all later stages too.
	Force bool
	// Work is nil if the disk does not change.
	Work *work
}

// work is all that a stage depends on, but for the disk before it. Its parts
// are done in this order.
type work struct {
	Account   *guest.Account `json:",omitempty"`
	Dirs      []ownedDir     `json:",omitempty"`
	Command   *guest.Command `json:",omitempty"`
	Copy      *guest.Copy    `json:",omitempty"`
	FilesHash string         `json:",omitempty"`
	FreeBytes int64          `json:",omitempty"` // that the disk must have
}

type ownedDir struct{ User, Path string }

// planner is the state between steps.
type planner struct {
	plan
	docker bool
	// kept are the variables of sandboxes, and seen those of steps.
	kept, seen map[string]string
}

// newPlan fails with an *api.BuildFailure. base may be nil.
func newPlan(r api.Recipe, base *repo.Image, fromImage bool, spec Spec) (plan, error) {
	p := planner{docker: r.Dockerfile}
	p.Image = *cmp.Or(base, &repo.Image{})
	p.kept = template.InitOf(&p.Image).Env
	p.seen = maps.Clone(p.kept)
	p.begin(fromImage, r.Force)
	for i, step := range r.Steps {
		step.Type = strings.ToUpper(step.Type)
		s := stage{Step: strconv.Itoa(i + 1), Force: step.Force}
		s.Title = fmt.Sprintf("[%s/%d] %s", s.Step, len(r.Steps), title(step))
		var err error
		if s.Work, err = p.step(step); err != nil {
			return plan{}, failure(s, err)
		}
		p.Stages = append(p.Stages, s)
	}
	p.end(p.docker && fromImage && !r.NoAccount, spec)
	return p.plan, complete(&p.Image, r, spec, false, false)
}

func (p *planner) begin(fromImage, force bool) {
	s := stage{Step: api.PhaseBase, Force: force}
	switch {
	case p.docker:
		p.Image.User, p.Image.WorkDir = cmp.Or(p.Image.User, "root"), path.Join("/", p.Image.WorkDir)
	case fromImage:
		p.Image.User = cmp.Or(p.Image.User, defaultUser)
		s.Title = "[base] Add the account user, and open /code and /usr/local"
		s.Work = &work{
			Account: &guest.Account{Name: defaultUser, Sudo: true}, Dirs: []ownedDir{{"root", "/code"}},
			Command: &guest.Command{Args: []string{"/bin/sh", "-c", openDirs}, User: "root", Dir: "/"},
		}
	}
	if p.Image.WorkDir != "" {
		p.Image.WorkDir = path.Join("/", p.Image.WorkDir)
	}
	p.Stages = append(p.Stages, s)
}

func (p *planner) end(addAccount bool, spec Spec) {
	if addAccount { // last, so that a Dockerfile finds its name and its ID free
		p.Stages = append(p.Stages, stage{
			Step: api.PhaseFinalize, Title: "[finalize] Add the account user", Work: &work{Account: &guest.Account{Name: defaultUser, Sudo: true}},
		})
	}
	if spec.MinFreeBytes > 0 {
		p.Stages = append(p.Stages, stage{Step: api.PhaseFinalize, Title: "[finalize] Check the free space", Work: &work{FreeBytes: spec.MinFreeBytes}})
	}
	image := &p.Image
	image.Env = nil
	for _, name := range slices.Sorted(maps.Keys(p.kept)) {
		image.Env = append(image.Env, name+"="+p.kept[name])
	}
}

// complete gives an image its size, and what it runs. The flags are those of a dockerfile.Graph.
func complete(image *repo.Image, r api.Recipe, spec Spec, setsCommand, setsHealth bool) error {
	image.CPUs, image.MemoryMiB = spec.Size.CPUs, spec.Size.MemoryMiB
	image.MaxCPUs, image.MaxMemoryMiB = spec.MaxSize.CPUs, spec.MaxSize.MemoryMiB
	if r.Init != "" {
		image.Start, image.Systemd = nil, r.Init == api.InitSystemd
	}
	start := repo.Start{Command: r.StartCmd, Ready: r.ReadyCmd, User: image.User, WorkDir: image.WorkDir}
	if r.Init == api.InitEntrypoint || r.Init == "" && r.StartCmd == "" && setsCommand && !r.IgnoreCmd {
		// Docker builds an image whose command fails.
		start.Command, start.Optional, setsHealth = template.Entrypoint(image), r.Init == "" && r.ReadyCmd == "", true
	}
	if start.Command == "" && r.Init == api.InitEntrypoint {
		return template.ErrNoEntrypoint
	} else if start.Command != "" && setsHealth && !r.IgnoreHealthCheck {
		start.Ready = cmp.Or(start.Ready, template.HealthCheck(image))
	}
	// Without either, the base's commands stay, with the user that they had.
	if start.Command != "" || start.Ready != "" {
		image.Start = &start
	}
	return nil
}

func (p *planner) step(step api.Step) (*work, error) {
	args := append(slices.Clone(step.Args), "", "") // for those that may be left out
	e := expander{vars: p.seen, docker: p.docker}
	switch step.Type {
	case api.StepRun:
		return p.run(guest.Command{Script: args[0], User: args[1]}), nil
	case api.StepExec:
		return p.run(guest.Command{Args: step.Args}), nil
	case api.StepCopy:
		c := &guest.Copy{
			Source: args[0], Destination: e.name(args[1]), Owner: e.word(args[2]), Mode: args[3], User: p.Image.User, WorkDir: p.Image.WorkDir,
		}
		if p.docker {
			c.Owner = cmp.Or(c.Owner, "0:0")
		}
		return &work{Copy: c, FilesHash: step.FilesHash}, e.err
	case api.StepWorkDir:
		dir := e.name(args[0])
		if !path.IsAbs(dir) {
			dir = path.Join("/", p.Image.WorkDir, dir)
		}
		if p.Image.WorkDir = path.Clean(dir); p.Image.WorkDir == "/" {
			return nil, e.err
		}
		return &work{Dirs: []ownedDir{{p.Image.User, p.Image.WorkDir}}}, e.err
	case api.StepUser:
		if p.Image.User = e.name(args[0]); p.Image.User == "root" {
			return nil, e.err
		}
		return &work{Account: &guest.Account{Name: p.Image.User}}, e.err
	}
	set := map[string]string{}
	for pair := range slices.Chunk(step.Args, 2) {
		if set[pair[0]] = e.word(pair[1]); len(pair[0])+1+len(set[pair[0]]) > maxWord {
			return nil, fmt.Errorf("%.100s is longer than the %d bytes that Linux allows", pair[0], maxWord)
		}
	}
	if maps.Copy(p.seen, set); step.Type == api.StepEnv {
		maps.Copy(p.kept, set)
	}
	return nil, cmp.Or(e.err, checkEnvSize(p.seen))
}

// run makes the directory first, which an image may lack or a step have removed.
func (p *planner) run(cmd guest.Command) *work {
	cmd.User, cmd.Dir, cmd.Env = cmp.Or(cmd.User, p.Image.User), p.Image.WorkDir, maps.Clone(p.seen)
	w := &work{Command: &cmd}
	if cmd.Dir != "" && cmd.Dir != "/" {
		w.Dirs = []ownedDir{{p.Image.User, cmd.Dir}}
	}
	return w
}

// title shows a step on one line. Values of variables stay out, as they may be secret.
func title(step api.Step) string {
	args := step.Args
	switch step.Type {
	case api.StepRun:
		args = args[:1]
	case api.StepExec:
		if step.Type = api.StepRun; len(args) == 3 && args[0] == "/bin/sh" && args[1] == "-c" {
			args = args[2:]
		}
	case api.StepCopy:
		args = args[:2]
	case api.StepEnv, api.StepArg:
		args = nil
		for pair := range slices.Chunk(step.Args, 2) {
			args = append(args, pair[0])
		}
	}
	return step.Type + " " + brief(strings.Join(args, " "))
}

func brief(text string) string {
	const most = 200
	text = strings.Join(strings.Fields(text), " ")
	if runes := []rune(text); len(runes) > most {
		return string(runes[:most]) + "…"
	}
	return text
}

// failure names the stage in an error.
func failure(s stage, err error) *api.BuildFailure {
	where := s.Step
	if where != api.PhaseBase && where != api.PhaseFinalize {
		where = "step " + where
	}
	return &api.BuildFailure{Step: s.Step, Message: fmt.Sprintf("%s: %v", where, err)}
}
