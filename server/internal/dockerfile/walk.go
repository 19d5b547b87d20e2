package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/solver/pb"
	"github.com/opencontainers/go-digest"

	"aenv/internal/buildstep"
)

var proxyNames = []string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}

// walker turns BuildKit's operations into steps. An operation is named by its digest, and the empty tree by "".
type walker struct {
	Graph
	definition *pb.Definition
	secrets    map[string][]byte
	ops        map[string]*pb.Op
	done       map[string]Tree
}

func walk(definition *pb.Definition, secrets map[string][]byte) (*Graph, error) {
	w := &walker{Graph: Graph{Lines: map[string]int{}}, definition: definition, secrets: secrets, ops: map[string]*pb.Op{}, done: map[string]Tree{"": {}}}
	var result string
	for _, data := range definition.Def {
		op := new(pb.Op)
		if err := op.UnmarshalVT(data); err != nil {
			return nil, err
		}
		w.ops[digest.FromBytes(data).String()], result = op, input(op, 0) // the last one only points at the result
	}
	if err := w.emit(result); err != nil {
		return nil, err
	}
	for id := result; id != ""; id = baseOf(w.ops[id]) {
		w.Base = w.done[id].Name
	}
	w.Result = w.done[result]
	return &w.Graph, nil
}

func input(op *pb.Op, index int64) string {
	if index < 0 || index >= int64(len(op.Inputs)) {
		return ""
	}
	return op.Inputs[index].Digest
}

// baseOf returns the tree that an operation changes.
func baseOf(op *pb.Op) string {
	for _, m := range op.GetExec().GetMounts() {
		if m.Dest == "/" {
			return input(op, m.Input)
		}
	}
	if actions := op.GetFile().GetActions(); len(actions) > 0 {
		return input(op, actions[0].Input)
	}
	return ""
}

// isDisk tells the trees that a builder mounts from those that it makes on the spot.
func isDisk(op *pb.Op) bool {
	if source := op.GetSource(); source != nil {
		return strings.HasPrefix(source.Identifier, "docker-image://")
	}
	return op.GetFile() == nil || len(op.Inputs) > 0
}

// emit adds the steps of a stage one after the other, so that one builder can do them all.
func (w *walker) emit(id string) error {
	var stage []string
	for ; id != ""; id = baseOf(w.ops[id]) {
		if _, done := w.done[id]; done {
			break
		}
		stage = slices.Insert(stage, 0, id)
	}
	for _, id := range stage {
		for _, in := range w.ops[id].Inputs {
			if in.Digest != baseOf(w.ops[id]) && isDisk(w.ops[in.Digest]) {
				if err := w.emit(in.Digest); err != nil {
					return err
				}
			}
		}
	}
	for _, id := range stage {
		if _, done := w.done[id]; done {
			continue
		} else if source := w.ops[id].GetSource(); source != nil {
			name := plainName(strings.TrimPrefix(source.Identifier, "docker-image://"))
			w.done[id], w.Lines[name] = Tree{Name: name}, w.lineOf(id)
		} else if err := w.addStep(id); err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) lineOf(id string) int {
	if places := w.definition.GetSource().GetLocations()[id].GetLocations(); len(places) > 0 && len(places[0].Ranges) > 0 {
		return int(places[0].Ranges[0].Start.Line)
	}
	return 0
}

func (w *walker) addStep(id string) (err error) {
	op := w.ops[id]
	s := &Step{Base: w.done[baseOf(op)], Title: w.definition.Metadata[id].GetDescription()["llb.customname"], Line: w.lineOf(id)}
	if exec := op.GetExec(); exec != nil {
		s.Run, err = w.run(s, op, exec)
	} else {
		s.Actions, err = w.actions(s, op)
	}
	if disks := Disks(s.Inputs); err == nil && len(disks) > MaxInputs {
		err = fmt.Errorf("it reads %d stages and images, counting the context as one, and the limit is %d", len(disks), MaxInputs)
	}
	if err != nil {
		return &Error{s.Line, err}
	}
	w.Steps = append(w.Steps, *s)
	w.done[id] = Tree{Step: len(w.Steps)}
	return nil
}

// WholeContext is the disk that holds all parts of the context.
var WholeContext = Tree{Context: "all"}

// Disk returns the disk that holds the tree.
func (t Tree) Disk() Tree {
	if t.Context != "" {
		return WholeContext
	}
	return t
}

// Disks lists the disks of some trees, each once.
func Disks(trees []Tree) (disks []Tree) {
	for _, tree := range trees {
		if !slices.Contains(disks, tree.Disk()) {
			disks = append(disks, tree.Disk())
		}
	}
	return disks
}

// source returns a tree of which the step reads what the pattern selects.
func (w *walker) source(s *Step, id, pattern string) (_ buildstep.Source, err error) {
	op, tree := w.ops[id], w.done[id]
	switch scheme, _, _ := strings.Cut(op.GetSource().GetIdentifier(), "://"); {
	case id == "":
		return buildstep.Source{}, nil
	case isDisk(op):
	case scheme == "local":
		tree = Tree{Context: path.Join("/", pattern)}
	case scheme == "http" || scheme == "https":
		remote := op.GetSource()
		return buildstep.Source{Download: &buildstep.Download{
			URL: remote.Identifier, Name: remote.Attrs[pb.AttrHTTPFilename], Checksum: remote.Attrs[pb.AttrHTTPChecksum],
		}}, nil
	case scheme != "":
		return buildstep.Source{}, errors.New("ADD of a Git repository is not supported; clone it in a RUN step")
	default:
		actions, err := w.actions(s, op)
		return buildstep.Source{Actions: actions}, err
	}
	s.Inputs = append(s.Inputs, tree)
	return buildstep.Source{Input: len(s.Inputs)}, nil
}

func (w *walker) actions(s *Step, op *pb.Op) (all []buildstep.Action, _ error) {
	for _, action := range op.GetFile().GetActions() {
		var a buildstep.Action
		var owner *pb.ChownOpt
		if dir := action.GetMkdir(); dir != nil {
			a, owner = buildstep.Action{Path: dir.Path, Directory: true, Mode: int(dir.Mode)}, dir.Owner
		} else if file := action.GetMkfile(); file != nil {
			a, owner = buildstep.Action{Path: file.Path, Data: file.Data, Mode: int(file.Mode)}, file.Owner
		} else if c := action.GetCopy(); c != nil {
			from, err := w.source(s, input(op, action.SecondaryInput), path.Join(c.Src, cmp.Or(c.IncludePatterns...)))
			if err != nil {
				return nil, err
			}
			a, owner = buildstep.Action{Path: c.Dest, Mode: int(c.Mode), Copy: &buildstep.Copy{
				From: from, Path: c.Src, Include: c.IncludePatterns, Exclude: c.ExcludePatterns, Required: c.RequiredPaths, ModeChange: c.ModeStr,
				Pattern: c.AllowWildcard, Unpack: c.AttemptUnpackDockerCompatibility,
			}}, c.Owner
		} else {
			return nil, fmt.Errorf("the operation %T is not supported", action.Action)
		}
		a.User, a.Group = accountOf(owner.GetUser()), accountOf(owner.GetGroup())
		all = append(all, a)
	}
	return all, nil
}

func accountOf(who *pb.UserOpt) string {
	if who == nil {
		return ""
	}
	return cmp.Or(who.GetByName().GetName(), strconv.Itoa(int(who.GetByID())))
}

func (w *walker) run(s *Step, op *pb.Op, exec *pb.ExecOp) (_ *buildstep.Run, err error) {
	meta := exec.Meta
	run := &buildstep.Run{Args: meta.Args, Env: meta.Env, Dir: meta.Cwd, User: meta.User, NoNetwork: exec.Network == pb.NetMode_NONE}
	proxy := meta.GetProxyEnv()
	w.Proxy = nil // it is the same for all
	for i, value := range []string{proxy.GetHttpProxy(), proxy.GetHttpsProxy(), proxy.GetFtpProxy(), proxy.GetNoProxy(), proxy.GetAllProxy()} {
		if value != "" {
			w.Proxy = append(w.Proxy, strings.ToUpper(proxyNames[i])+"="+value, proxyNames[i]+"="+value)
		}
	}
	for _, variable := range exec.Secretenv {
		run.Mounts = append(run.Mounts, buildstep.Mount{Kind: buildstep.SecretEnv, Target: variable.Name, ID: variable.ID, Optional: variable.Optional})
	}
	for _, from := range exec.Mounts {
		m := buildstep.Mount{Kind: buildstep.Bind, Target: from.Dest, Path: from.Selector, ReadOnly: from.Readonly}
		switch secret := from.SecretOpt; {
		case from.Dest == "/", from.GetSSHOpt().GetOptional():
			continue
		case from.MountType == pb.MountType_SSH:
			return nil, errors.New("--mount=type=ssh is not supported; pass a key as a secret")
		case from.MountType == pb.MountType_SECRET:
			m.Kind, m.ID, m.UID, m.GID, m.Mode, m.Optional = buildstep.Secret, secret.ID, int(secret.Uid), int(secret.Gid), int(secret.Mode), secret.Optional
		case from.MountType == pb.MountType_TMPFS:
			m.Kind, m.Size = buildstep.Tmpfs, from.GetTmpfsOpt().GetSize()
		case from.MountType == pb.MountType_CACHE:
			m.Kind, m.ID = buildstep.Cache, from.CacheOpt.ID
		}
		if m.Kind == buildstep.Bind || m.Kind == buildstep.Cache {
			if m.From, err = w.source(s, input(op, from.Input), from.Selector); err != nil {
				return nil, err
			}
		}
		run.Mounts = append(run.Mounts, m)
	}
	for _, m := range run.Mounts {
		if _, given := w.secrets[m.ID]; (m.Kind == buildstep.Secret || m.Kind == buildstep.SecretEnv) && !given && !m.Optional {
			return nil, fmt.Errorf("it requires the secret %s, which the build was not given", m.ID)
		}
	}
	if len(run.Args) == 0 {
		return nil, errors.New("RUN needs a command")
	}
	return run, nil
}
