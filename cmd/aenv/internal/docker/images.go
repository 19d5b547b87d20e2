package docker

import (
	"cmp"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/distribution/reference"
	"github.com/gorilla/mux"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/moby/moby/api/types/image"

	"aenv/server/api"
)

// untagged begins the template of an image that has no name.
const untagged = "untagged/"

var imageID = regexp.MustCompile(`^(sha256:)?[0-9a-f]{4,64}$`)

// findImage takes an ID or its beginning, an image's name, or a template's. It also returns the names
// that it was found under: all, if that was by its ID.
func (c call) findImage(name string) (found api.Image, names []string, err error) {
	candidates := []string{name, strings.TrimSuffix(name, ":latest")}
	if whole, err := api.WholeName(name); err == nil {
		candidates = slices.Insert(candidates, 0, whole)
	}
	for _, candidate := range slices.Compact(candidates) {
		if strings.HasPrefix(name, "sha256:") || name == "" {
			break
		} else if found, err = c.Node.Image(c.r.Context(), candidate); !isAbsent(err) {
			c.note(found)
			return found, []string{found.Name}, err
		}
	}
	if imageID.MatchString(name) {
		prefix := "sha256:" + strings.TrimPrefix(name, "sha256:")
		if found, names, err = c.findByID(prefix); err == nil && len(names) == 0 {
			if _, err = c.allImages(); err == nil {
				found, names, err = c.findByID(prefix)
			}
		}
		if err != nil || len(names) > 0 {
			return found, names, err
		}
	}
	return found, nil, refuse(http.StatusNotFound, "No such image: %.300s", name)
}

// findByID goes by the names that have been seen, and asks the node whether each still holds.
func (c call) findByID(prefix string) (found api.Image, names []string, _ error) {
	c.mu.Lock()
	ids := []string{prefix}
	if c.images[prefix] == nil {
		ids = slices.DeleteFunc(slices.Collect(maps.Keys(c.images)), func(id string) bool { return !strings.HasPrefix(id, prefix) })
	}
	known := slices.Clone(c.images[cmp.Or(ids...)])
	c.mu.Unlock()
	if len(ids) > 1 {
		return found, nil, invalid("%s begins the IDs of %d images", prefix, len(ids))
	}
	for _, name := range known {
		if now, err := c.Node.Image(c.r.Context(), name); err == nil && now.Digest == ids[0] {
			found, names = now, append(names, name)
		} else if err != nil && !isAbsent(err) {
			return found, nil, err
		}
	}
	return found, names, nil
}

func (e *Endpoint) note(seen api.Image) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if seen.Name != "" && !slices.Contains(e.images[seen.Digest], seen.Name) {
		e.images[seen.Digest] = append(e.images[seen.Digest], seen.Name)
	}
}

// allImages returns each image under all its names, by its ID.
func (c call) allImages() (map[string][]api.Image, error) {
	all, names := map[string][]api.Image{}, map[string][]string{}
	for one, err := range c.Node.Images(c.r.Context()) {
		if err != nil {
			return nil, err
		}
		all[one.Digest], names[one.Digest] = append(all[one.Digest], one), append(names[one.Digest], one.Name)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.images = names
	return all, nil
}

// spell returns names as Docker shows them.
func spell(names ...string) (tags, digests []string) {
	tags, digests = []string{}, []string{}
	for _, name := range names {
		if strings.HasPrefix(name, untagged) {
			continue
		} else if named, err := reference.ParseDockerRef(name); err == nil {
			name = reference.FamiliarString(named)
		} else if _, tag := api.SplitName(name); tag == "" {
			name += ":latest"
		}
		if strings.Contains(name, "@") {
			digests = append(digests, name)
		} else {
			tags = append(tags, name)
		}
	}
	return tags, digests
}

func (c call) listImages() error {
	filters, err := c.filters("dangling", "label", "reference")
	if err != nil {
		return err
	} else if old := c.query("filter"); old != "" {
		filters["reference"] = append(filters["reference"], old)
	}
	all, err := c.allImages()
	if err != nil {
		return err
	}
	summaries := []image.Summary{}
	for id, aliases := range all {
		s := image.Summary{ID: id, Created: aliases[0].CreatedAt.Unix(), Containers: -1, SharedSize: -1, RepoTags: []string{}, RepoDigests: []string{}}
		for _, alias := range aliases {
			if tags, digests := spell(alias.Name); len(filters["reference"]) == 0 || matchesAny(filters["reference"], cmp.Or(append(tags, digests...)...)) {
				s.RepoTags, s.RepoDigests = append(s.RepoTags, tags...), append(s.RepoDigests, digests...)
			}
		}
		named, dangling := len(s.RepoTags)+len(s.RepoDigests) > 0, strings.ToLower(cmp.Or(filters["dangling"]...))
		if len(filters["label"]) == 0 && (named || len(filters["reference"]) == 0) && (dangling == "" || named != (dangling == "true" || dangling == "1")) {
			summaries = append(summaries, s)
		}
	}
	slices.SortFunc(summaries, func(a, b image.Summary) int {
		return cmp.Or(cmp.Compare(b.Created, a.Created), cmp.Compare(a.ID, b.ID))
	})
	return c.answer(http.StatusOK, summaries)
}

func matchesAny(patterns []string, name string) bool {
	bare, _ := api.SplitName(name)
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		whole, _ := path.Match(pattern, name) // a malformed one matches nothing
		part, _ := path.Match(pattern, strings.TrimSuffix(bare, "@sha256"))
		return whole || part
	})
}

func (c call) inspectImage() error {
	found, names, err := c.findImage(mux.Vars(c.r)["image"])
	if err != nil {
		return err
	}
	reply := image.InspectResponse{
		ID: found.Digest, Created: found.CreatedAt.Format(time.RFC3339Nano), Os: "linux", Architecture: found.Architecture,
		Config: new(dockerspec.DockerOCIImageConfig), RootFS: image.RootFS{Type: "layers", Layers: []string{found.Digest}},
	}
	reply.RepoTags, reply.RepoDigests = spell(names...)
	config := reply.Config
	config.Env, config.User, config.WorkingDir, config.Entrypoint, config.Cmd = found.Env, found.User, found.WorkDir, found.Entrypoint, found.Cmd
	return c.answer(http.StatusOK, reply)
}

func (c call) imageHistory() error {
	found, names, err := c.findImage(mux.Vars(c.r)["image"])
	if err != nil {
		return err
	}
	tags, _ := spell(names...)
	return c.answer(http.StatusOK, []image.HistoryResponseItem{{ID: found.Digest, Created: found.CreatedAt.Unix(), Tags: tags}})
}

// wholeName joins the parameters that name an image.
func wholeName(name, tag string) (string, error) {
	if strings.Contains(tag, ":") {
		name += "@" + tag
	} else if template, _ := api.SplitName(name); tag != "" {
		name = template + ":" + tag
	}
	whole, err := api.WholeName(name)
	if err != nil {
		return "", invalid("%.300q: %v", name, err)
	}
	return whole, nil
}

func (c call) tagImage() error {
	whole, err := wholeName(c.query("repo"), c.query("tag"))
	if err != nil {
		return err
	}
	found, _, err := c.findImage(mux.Vars(c.r)["image"])
	if err != nil {
		return err
	}
	return c.done(http.StatusCreated, c.name(found, whole))
}

// name gives an image further names, and takes away the one that only stood in for them.
func (c call) name(found api.Image, names ...string) error {
	source := found.Name
	for _, found.Name = range names {
		template, tag := api.SplitName(found.Name)
		if _, err := c.Node.AssignTags(c.r.Context(), api.NewTags{Target: source, Name: template, Tags: []string{tag}}); err != nil {
			return err
		}
		c.note(found)
	}
	if len(names) > 0 && strings.HasPrefix(source, untagged) {
		return c.Node.DeleteTemplate(c.r.Context(), source)
	}
	return nil
}

func (c call) removeImage() error {
	asked := mux.Vars(c.r)["image"]
	found, names, err := c.findImage(asked)
	if err != nil {
		return err
	} else if len(names) > 1 && !c.flag("force") {
		return conflict("conflict: unable to delete %s (must be forced) - image is referenced in multiple repositories", asked)
	}
	for _, b := range c.all() {
		if s := b.now(); !c.flag("force") && s.Image.Digest == found.Digest && slices.Contains(names, s.Image.Name) {
			return conflict("conflict: unable to remove repository reference %q (must force) - container %.12s is using it", asked, s.ID)
		}
	}
	var removed []image.DeleteResponse
	for _, name := range names {
		target := name
		if _, tag := api.SplitName(name); tag == "" && !strings.HasPrefix(name, untagged) {
			target += ":" + api.DefaultTag // or else its other tags would go too
		}
		if err := c.Node.DeleteTemplate(c.r.Context(), target); err != nil {
			return err
		}
		shown, digests := spell(name)
		removed = append(removed, image.DeleteResponse{Untagged: cmp.Or(append(shown, append(digests, found.Digest)...)...)})
	}
	return c.answer(http.StatusOK, removed)
}
