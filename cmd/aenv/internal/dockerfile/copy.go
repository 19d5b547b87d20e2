package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	mode "github.com/tonistiigi/dchapes-mode"

	"aenv/cmd/aenv/internal/buildcontext"
	"aenv/server/api"
)

var remote = regexp.MustCompile(`^(\w+://|git@)`)

func (c *converter) copy(i *instructions.CopyCommand) error {
	if i.From != "" {
		return errors.New("COPY --from is not supported; build the image with Docker, push it, and 'aenv pull' it")
	}
	return c.files(i.SourcesAndDest, i.Chown, i.Chmod, buildcontext.Selection{Exclude: i.ExcludePatterns, Parents: i.Parents})
}

func (c *converter) add(i *instructions.AddCommand) error {
	if i.Checksum != "" || i.KeepGitDir != nil {
		return errors.New("ADD from a URL is not supported; fetch it in a RUN step")
	}
	return c.files(i.SourcesAndDest, i.Chown, i.Chmod, buildcontext.Selection{Exclude: i.ExcludePatterns, Unpack: i.Unpack == nil || *i.Unpack})
}

func (c *converter) files(paths instructions.SourcesAndDest, owner, modes string, s buildcontext.Selection) error {
	destination, err := c.vars.forNode(paths.DestPath)
	owner, ownerErr := c.vars.forNode(owner)
	modes, modesErr := c.vars.expand(modes)
	if err := cmp.Or(err, ownerErr, modesErr, c.sources(paths, &s)); err != nil {
		return err
	}
	if _, err := strconv.ParseUint(modes, 8, 12); err != nil && modes != "" { // the node takes octal ones only
		change, err := mode.Parse(modes)
		if err != nil || strings.ContainsAny(modes, "0123456789") {
			return fmt.Errorf("--chmod takes a mode such as 644 or u+x, not %q", modes)
		}
		s.Chmod, modes = change.Apply, ""
	}
	batches, err := c.Context.Select(s)
	if err == nil && len(batches) == 0 {
		c.note("nothing matches " + strings.Join(s.Sources, " "))
	}
	for _, files := range batches {
		c.step(api.StepCopy, files.Source, destination, owner, modes)
		c.plan.Steps[len(c.plan.Steps)-1].Files = files
	}
	return err
}

func (c *converter) sources(paths instructions.SourcesAndDest, s *buildcontext.Selection) (err error) {
	for _, word := range paths.SourcePaths {
		source, err := c.vars.expand(word)
		if err != nil {
			return err
		} else if remote.MatchString(source) {
			return errors.New("ADD or COPY from a URL is not supported; fetch it in a RUN step")
		}
		s.Sources = append(s.Sources, source)
	}
	for _, document := range paths.SourceContents {
		if document.Expand {
			if document.Data, err = c.vars.expandDocument(document.Data); err != nil {
				return err
			}
		}
		s.Documents = append(s.Documents, buildcontext.Document{Name: document.Path, Text: document.Data})
	}
	return nil
}
