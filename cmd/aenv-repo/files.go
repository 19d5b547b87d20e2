package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"aenv/blockdev/files"
	"aenv/blockdev/overlaybd"
	"aenv/blockdev/registry"
	"aenv/repo"
)

// inspection holds the flags of the commands that read files.
type inspection struct {
	disk    string
	flushed bool
	access  registry.Options
}

func (in *inspection) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&in.disk, "disk", "", "read this `volume`, such as drive1, in place of the root disk")
	cmd.Flags().BoolVar(&in.flushed, "require-flushed", false, "fail if a guest had not written its files out")
	registryFlags(cmd, &in.access)
}

// with opens the named snapshots' file systems, and warns of any that is not flushed.
func (in *inspection) with(ctx context.Context, r *repo.Repo, names []string, use func([]*files.Tree) error) error {
	remote := overlaybd.NewRemote(in.access, nil)
	defer remote.Close()
	reader, trees := files.NewReader(r).WithRemote(remote.Open), make([]*files.Tree, len(names))
	for i, name := range names {
		_, m, err := resolve(ctx, r, name)
		if err != nil {
			return err
		}
		if trees[i], err = files.Open(ctx, reader, m, in.disk); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if unflushed := fmt.Errorf("the guest of %s had not flushed its files, so its latest writes may be missing", name); !trees[i].Flushed {
			if in.flushed {
				return unflushed
			}
			complain("warning: " + unflushed.Error())
		}
	}
	return use(trees)
}

// file is the JSON of a file, as the API spells it.
type file struct {
	Path       string    `json:"path"`
	PathBytes  []byte    `json:"pathBytes,omitempty"`
	Type       string    `json:"type"`
	Mode       uint16    `json:"mode"`
	UID        uint32    `json:"uid"`
	GID        uint32    `json:"gid"`
	Size       int64     `json:"size"`
	ModifiedAt time.Time `json:"modifiedAt"`
	Target     string    `json:"target,omitempty"`
}

func fileOf(f *files.File) *file {
	if f == nil {
		return nil
	}
	out := &file{f.Path, nil, f.Type, f.Mode, f.UID, f.GID, f.Size, f.Modified, f.Target}
	if !utf8.ValidString(f.Path) {
		out.PathBytes = []byte(f.Path)
	}
	return out
}

func (a *app) lsFilesCommand() *cobra.Command {
	var in inspection
	var shallow, long bool
	cmd := a.withRepo(&cobra.Command{
		Use:     "ls-files NAME [PATH]",
		Short:   "List the files of an image or a snapshot, without booting it",
		Example: "  aenv-repo ls-files rollout-7 /work -l\n  aenv-repo ls-files base --shallow",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		return in.with(ctx, r, args[:1], func(trees []*files.Tree) error {
			out, all := bufio.NewWriter(os.Stdout), []*file{}
			defer out.Flush()
			for f, err := range trees[0].List(ctx, files.Scope{Path: append(args, "")[1], Shallow: shallow}) {
				switch {
				case err != nil:
					return err
				case a.json:
					all = append(all, fileOf(f))
				case long:
					target := strings.TrimSuffix(" -> "+printable(f.Target), " -> ")
					fmt.Fprintf(out, "%-9s %04o %5d %5d %12d %s %s%s\n", f.Type, f.Mode, f.UID, f.GID, f.Size, f.Modified.Format(time.RFC3339), printable(f.Path), target)
				default:
					fmt.Fprintln(out, printable(f.Path))
				}
			}
			if a.json {
				return printJSON(map[string]any{"flushed": trees[0].Flushed, "files": all})
			}
			return out.Flush()
		})
	})
	cmd.Flags().BoolVarP(&long, "long", "l", false, "also show type, mode, owner, group, size and time")
	cmd.Flags().BoolVar(&shallow, "shallow", false, "leave out what subdirectories hold")
	in.addTo(cmd)
	return cmd
}

func (a *app) catCommand() *cobra.Command {
	var in inspection
	cmd := a.withRepo(&cobra.Command{
		Use:     "cat NAME PATH",
		Short:   "Write a file of an image or a snapshot to stdout, without booting it",
		Example: "  aenv-repo cat rollout-7 /work/result.json",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		return in.with(ctx, r, args[:1], func(trees []*files.Tree) error {
			content, err := trees[0].Read(ctx, args[1])
			if err == nil {
				_, err = io.CopyBuffer(struct{ io.Writer }{os.Stdout}, content, make([]byte, 4<<20))
			}
			return err
		})
	})
	in.addTo(cmd)
	return cmd
}

// fileChange is the JSON of a change, as the API spells it.
type fileChange struct {
	Path  string `json:"path"`
	Kind  string `json:"kind"`
	Old   *file  `json:"old,omitempty"`
	New   *file  `json:"new,omitempty"`
	Patch string `json:"patch,omitempty"`
}

// diffFiles prints the changes below a path, and reports whether there are none.
func (a *app) diffFiles(ctx context.Context, from, to *files.Tree, scope files.Scope, patches bool) (equal bool, err error) {
	out, all, equal := bufio.NewWriter(os.Stdout), []fileChange{}, true
	defer out.Flush()
	onTerminal := term.IsTerminal(int(os.Stdout.Fd()))
	for c, err := range files.Diff(ctx, from, to, scope) {
		var patch string
		if equal = false; err == nil && patches {
			patch, err = c.Patch(ctx)
		}
		switch {
		case err != nil:
			return false, err
		case a.json:
			all = append(all, fileChange{c.Path, c.Kind, fileOf(c.Old), fileOf(c.New), patch})
		case !patches:
			fmt.Fprintf(out, "%-10s %s\n", c.Kind, printable(c.Path))
		case onTerminal:
			for line := range strings.Lines(patch) {
				fmt.Fprintln(out, printable(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    ")))
			}
		default:
			fmt.Fprint(out, patch)
		}
	}
	if a.json {
		return equal, printJSON(map[string]any{"flushed": from.Flushed && to.Flushed, "changes": all})
	}
	return equal, out.Flush()
}
