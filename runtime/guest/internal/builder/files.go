package builder

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	rooted "github.com/containerd/continuity/fs"
	"github.com/moby/go-archive"
	"github.com/moby/go-archive/chrootarchive"
	"github.com/moby/go-archive/compression"
	fscopy "github.com/tonistiigi/fsutil/copy"

	"aenv/internal/buildstep"
	"aenv/runtime/guest/internal/account"
)

// apply changes the tree at root, as BuildKit would.
func (j *job) apply(root string, actions []buildstep.Action) error {
	for _, a := range actions {
		owner, err := ownerOf(root, a)
		if err != nil {
			return err
		}
		target, err := rooted.RootPath(root, path.Join("/", a.Path))
		switch {
		case err != nil:
		case a.Copy != nil:
			err = j.copy(root, a, owner)
		case a.Directory:
			_, err = fscopy.MkdirAll(target, fs.FileMode(a.Mode).Perm(), owner.chowner(), nil)
		default:
			err = errors.Join(os.WriteFile(target, a.Data, fs.FileMode(a.Mode).Perm()), fscopy.Chown(target, nil, owner.chowner()))
		}
		if err != nil {
			return errors.New(strings.ReplaceAll(err.Error(), root+"/", "/"))
		}
	}
	return nil
}

// owner is nil to keep a file's own.
type owner fscopy.User

func (o *owner) chowner() fscopy.Chowner {
	return func(old *fscopy.User) (*fscopy.User, error) {
		if o == nil {
			return old, nil
		}
		return (*fscopy.User)(o), nil
	}
}

// ownerOf takes a lone number for the group too, and passes over a name that the tree lacks.
func ownerOf(root string, a buildstep.Action) (*owner, error) {
	if a.User == "" && a.Group == "" {
		return nil, nil
	}
	etc, err := rooted.RootPath(root, "/etc")
	if err != nil {
		return nil, err
	}
	accounts, err := account.Load(etc)
	if err != nil {
		return nil, err
	}
	o := new(owner)
	if id, err := strconv.Atoi(a.User); err == nil {
		o.UID, o.GID = id, id
	} else if u, err := accounts.Lookup(a.User); err == nil {
		o.UID, o.GID = int(u.UID), int(u.GID)
	} else {
		log.Printf("warning: there is no user %s, so root stands in", a.User)
	}
	if u, err := accounts.Lookup("root:" + a.Group); err != nil {
		log.Printf("warning: there is no group %s, so the user's stands in", a.Group)
	} else if a.Group != "" {
		o.GID = int(u.GID)
	}
	return o, nil
}

func (j *job) copy(root string, a buildstep.Action, owner *owner) error {
	c := a.Copy
	from, err := j.open(c.From)
	if err != nil {
		return err
	}
	matches := []string{cleaned(c.Path)}
	if c.Pattern {
		if matches, err = fscopy.ResolveWildcards(from, matches[0], true); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, name := range slices.Concat(matches, c.Required) {
		if source, err := rooted.RootPath(from, name); err != nil || !exists(source) {
			return fmt.Errorf("%q was not found; it may be missing, or left out by .dockerignore", path.Join("/", name))
		}
	}
	info := fscopy.CopyInfo{
		Chown: owner.chowner(), ModeStr: c.ModeChange, IncludePatterns: c.Include, ExcludePatterns: c.Exclude, CopyDirContents: c.Pattern, FollowLinks: c.Pattern,
	}
	if a.Mode != -1 && c.ModeChange == "" {
		info.Mode = &a.Mode
	}
	for _, name := range matches {
		source, _ := rooted.RootPath(from, name) // as above
		info := info
		if path.Join("/", name) == "/lost+found" {
			continue // it is the disk's, and not the image's
		} else if source == from && exists(from+"/lost+found") {
			info.ExcludePatterns = append(slices.Clip(c.Exclude), "lost+found")
		}
		if c.Unpack && isArchive(source) {
			err = unpack(source, root, a.Path, owner)
		} else {
			err = fscopy.Copy(context.Background(), from, name, root, cleaned(a.Path), fscopy.WithCopyInfo(info), fscopy.AllowXAttrErrors)
		}
		if err != nil {
			return errors.New(strings.ReplaceAll(err.Error(), from+"/", "/"))
		}
	}
	return nil
}

// cleaned keeps an ending that says that a path is a directory.
func cleaned(name string) string {
	clean := path.Join("/", name)
	for _, ending := range []string{"/.", "/"} {
		if strings.HasSuffix(name, ending) {
			return strings.TrimSuffix(clean, "/") + ending
		}
	}
	return clean
}

func exists(name string) bool {
	_, err := os.Lstat(name)
	return err == nil
}

func isArchive(name string) bool {
	if info, err := os.Lstat(name); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(name)
	if err != nil {
		return false
	}
	defer file.Close()
	plain, err := compression.DecompressStream(file)
	if err != nil {
		return false
	}
	defer plain.Close()
	_, err = tar.NewReader(plain).Next()
	return err == nil
}

func unpack(source, root, dir string, owner *owner) error {
	target, err := rooted.RootPath(root, dir)
	if err == nil {
		_, err = fscopy.MkdirAll(target, 0o755, owner.chowner(), nil)
	}
	if err != nil {
		return err
	}
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	options := &archive.TarOptions{BestEffortXattrs: true}
	if owner != nil {
		options.ChownOpts = &archive.ChownOpts{UID: owner.UID, GID: owner.GID}
	}
	return chrootarchive.Untar(file, target, options)
}
