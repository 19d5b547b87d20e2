package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"aenv/blockdev/files"
	"aenv/blockdev/overlaybd"
	"aenv/blockdev/registry"
	"aenv/repo"
)

// comparison is what diff prints.
type comparison struct {
	A        repo.Digest   `json:"a"`
	B        repo.Digest   `json:"b"`
	Equal    bool          `json:"equal"`
	Settings []settingDiff `json:"settings"`
	Volumes  []volumeDiff  `json:"volumes"`
}

// settingDiff holds JSON values, null on a side that lacks the setting.
type settingDiff struct {
	Name string          `json:"name"`
	A    json.RawMessage `json:"a"`
	B    json.RawMessage `json:"b"`
}

type volumeDiff struct {
	Name string `json:"name"`
	// A size is null on a side that lacks the volume, and then there are no ranges.
	SizeA        *int64            `json:"sizeA"`
	SizeB        *int64            `json:"sizeB"`
	Bytes        int64             `json:"bytes"`
	ChangedBytes int64             `json:"changedBytes"`
	Ranges       []repo.Difference `json:"ranges"`
}

func (a *app) diffCommand() *cobra.Command {
	var exitCode, summary, byFile, patches, gitIgnore bool
	var in inspection
	cmd := a.withRepo(&cobra.Command{
		Use:   "diff A B [PATH]",
		Short: "Show the settings and byte ranges, or the files, in which two snapshots differ",
		Long: `Compare two names or manifest digests: their image and machine settings, and the bytes of each volume.
With --files, compare the files below PATH instead, by their contents and never by their times.
The answer is exact. Data is read only where the chunks' digests differ.`,
		Example: "  aenv-repo diff base tasks/1234 --summary\n  aenv-repo diff --files prepared rollout-7\n  aenv-repo diff --patch prepared rollout-7 /work/repo | git apply",
	}, func(ctx context.Context, r *repo.Repo, args []string) (err error) {
		var equal bool
		switch {
		case byFile || patches:
			err = in.with(ctx, r, args[:2], func(trees []*files.Tree) (err error) {
				equal, err = a.diffFiles(ctx, trees[0], trees[1], files.Scope{Path: append(args, "")[2], GitIgnore: gitIgnore}, patches)
				return err
			})
		case len(args) > 2 || in.disk != "" || in.flushed || gitIgnore:
			return errors.New("a PATH, --disk, --gitignore or --require-flushed needs --files")
		default:
			equal, err = a.diffBytes(ctx, r, in.access, args, summary)
		}
		if err == nil && exitCode && !equal {
			return fmt.Errorf("%s and %s differ", args[0], args[1])
		}
		return err
	})
	cmd.Flags().BoolVar(&exitCode, "exit-code", false, "exit with 1 if they differ")
	cmd.Flags().BoolVar(&summary, "summary", false, "leave the single ranges out of the text")
	cmd.Flags().BoolVar(&byFile, "files", false, "compare files")
	cmd.Flags().BoolVarP(&patches, "patch", "p", false, "compare files, and print a patch for 'git apply' in PATH")
	cmd.Flags().BoolVar(&gitIgnore, "gitignore", false, "leave out the files that git ignores in B")
	in.addTo(cmd)
	return cmd
}

func (a *app) diffBytes(ctx context.Context, r *repo.Repo, access registry.Options, names []string, summary bool) (equal bool, err error) {
	remote := overlaybd.NewRemote(access, nil)
	defer remote.Close()
	c, err := compare(ctx, r, remote.Open, names[0], names[1])
	if err != nil {
		return false, err
	} else if a.json {
		return c.Equal, printJSON(c)
	}
	return c.Equal, c.print(names[0], names[1], summary)
}

func compare(ctx context.Context, r *repo.Repo, remote repo.RemoteOpener, nameA, nameB string) (*comparison, error) {
	refA, a, err := resolve(ctx, r, nameA)
	if err != nil {
		return nil, err
	}
	refB, b, err := resolve(ctx, r, nameB)
	if err != nil {
		return nil, err
	}
	c := &comparison{A: refA.Manifest, B: refB.Manifest}
	if c.Settings, err = compareSettings(a, b); err != nil {
		return nil, err
	}
	c.Equal = len(c.Settings) == 0
	reader := r.NewReader(r).WithRemote(remote)
	for _, v := range slices.Concat(a.Volumes, b.Volumes) {
		if slices.ContainsFunc(c.Volumes, func(d volumeDiff) bool { return d.Name == v.Name }) {
			continue
		}
		d, err := compareVolumes(ctx, reader, a, b, v.Name)
		if err != nil {
			return nil, fmt.Errorf("compare volume %s: %w", v.Name, err)
		}
		c.Volumes, c.Equal = append(c.Volumes, d), c.Equal && d.equal()
	}
	return c, nil
}

func compareVolumes(ctx context.Context, reader *repo.Reader, a, b *repo.Manifest, name string) (volumeDiff, error) {
	d := volumeDiff{Name: name, Ranges: []repo.Difference{}}
	va, inA := a.Volume(name)
	vb, inB := b.Volume(name)
	if inA {
		d.SizeA = &va.Size
	}
	if inB {
		d.SizeB = &vb.Size
	}
	if !inA || !inB {
		return d, nil
	}
	ranges, err := reader.Diff(ctx, va, vb)
	for _, r := range ranges {
		d.Ranges, d.Bytes, d.ChangedBytes = append(d.Ranges, r), d.Bytes+r.Length, d.ChangedBytes+r.Changed
	}
	return d, err
}

func (d volumeDiff) equal() bool {
	return d.SizeA != nil && d.SizeB != nil && *d.SizeA == *d.SizeB && len(d.Ranges) == 0
}

func compareSettings(a, b *repo.Manifest) ([]settingDiff, error) {
	inA, errA := settings(a)
	inB, errB := settings(b)
	names := slices.AppendSeq(slices.Collect(maps.Keys(inA)), maps.Keys(inB))
	slices.Sort(names)
	diffs := []settingDiff{}
	for _, name := range slices.Compact(names) {
		if string(inA[name]) != string(inB[name]) {
			diffs = append(diffs, settingDiff{name, inA[name], inB[name]})
		}
	}
	return diffs, errors.Join(errA, errB)
}

// settings returns a manifest's settings under names such as "image.env".
func settings(m *repo.Manifest) (map[string]json.RawMessage, error) {
	var groups map[string]map[string]json.RawMessage
	data, err := json.Marshal(map[string]any{"image": m.Image, "machine": m.Machine})
	if err == nil {
		err = json.Unmarshal(data, &groups)
	}
	flat := map[string]json.RawMessage{}
	for group, values := range groups {
		for name, value := range values {
			flat[group+"."+name] = value
		}
	}
	return flat, err
}

func (c *comparison) print(nameA, nameB string, summary bool) error {
	out := bufio.NewWriter(os.Stdout)
	shown := func(value json.RawMessage) string {
		if value == nil {
			return "(none)"
		}
		return printable(string(value))
	}
	for _, s := range c.Settings {
		fmt.Fprintf(out, "%s: %s -> %s\n", s.Name, shown(s.A), shown(s.B))
	}
	for _, v := range c.Volumes {
		switch {
		case v.SizeB == nil:
			fmt.Fprintf(out, "Volume %s: only in %s\n", v.Name, nameA)
		case v.SizeA == nil:
			fmt.Fprintf(out, "Volume %s: only in %s\n", v.Name, nameB)
		case v.equal():
			fmt.Fprintf(out, "Volume %s: equal\n", v.Name)
		default:
			v.print(out, summary)
		}
	}
	return out.Flush()
}

func (d volumeDiff) print(out *bufio.Writer, summary bool) {
	if *d.SizeA != *d.SizeB {
		fmt.Fprintf(out, "Volume %s: size %d -> %d\n", d.Name, *d.SizeA, *d.SizeB)
	}
	fmt.Fprintf(out, "Volume %s: %s changed, in %s of %s in all\n", d.Name, count(d.ChangedBytes, "byte"), count(len(d.Ranges), "range"), size(d.Bytes))
	if summary || len(d.Ranges) == 0 {
		return
	}
	fmt.Fprintf(out, "%16s  %12s  %12s\n", "OFFSET", "LENGTH", "CHANGED")
	for _, r := range d.Ranges {
		fmt.Fprintf(out, "%16d  %12d  %12d\n", r.Offset, r.Length, r.Changed)
	}
}
