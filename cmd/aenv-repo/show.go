package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"aenv/repo"
)

// description is what show prints. A digest has no name, generation or time.
type description struct {
	Name       string            `json:"name,omitempty"`
	Digest     repo.Digest       `json:"manifest"`
	Generation uint64            `json:"generation,omitempty"`
	Time       time.Time         `json:"time,omitzero"`
	Expires    time.Time         `json:"expires,omitzero"`
	Labels     map[string]string `json:"labels,omitempty"`
	*repo.Manifest
	Layers map[repo.Digest]repo.LayerInfo `json:"layers"`
}

func (a *app) showCommand() *cobra.Command {
	return a.withRepo(&cobra.Command{
		Use:     "show NAME",
		Short:   "Describe a name or a manifest digest: volumes, layers, environment",
		Example: "  aenv-repo show base\n  aenv-repo show base --json | jq -r .manifest",
	}, func(ctx context.Context, r *repo.Repo, args []string) error {
		d, err := describe(ctx, r, args[0])
		if err != nil {
			return err
		} else if a.json {
			return printJSON(d)
		}
		_, err = os.Stdout.WriteString(d.text())
		return err
	})
}

func describe(ctx context.Context, r *repo.Repo, name string) (*description, error) {
	ref, m, err := resolve(ctx, r, name)
	if err != nil {
		return nil, err
	}
	d := &description{ref.Name, ref.Manifest, ref.Generation, ref.Time, ref.Expires, ref.Labels, m, map[repo.Digest]repo.LayerInfo{}}
	for _, v := range m.Volumes {
		for _, layer := range v.Layers {
			if d.Layers[layer], err = r.Layer(ctx, layer); err != nil {
				return nil, err
			}
		}
	}
	return d, nil
}

func (d *description) text() string {
	var f fields
	if d.Name != "" {
		f.add("Name", d.Name)
		f.add("Updated", fmt.Sprintf("%s (generation %d)", d.Time.Format(time.RFC3339), d.Generation))
	}
	if !d.Expires.IsZero() {
		f.add("Expires", d.Expires.Format(time.RFC3339))
	}
	f.add("Manifest", d.Digest.String())
	if !d.Parent.IsZero() {
		f.add("Parent", d.Parent.String())
	}
	f.pairs("Label", d.Labels)
	f.pairs("Annotation", d.Annotations)
	if d.Image != nil {
		f.image(d.Image)
	}
	if m := d.Machine; m != nil {
		f.add("Runtime", m.Runtime+" "+m.Version+", "+m.Model)
		f.add("Machine", fmt.Sprintf("%s, %d MiB", count(m.CPUs, "vCPU"), m.MemoryMiB))
		f.add("CPU", m.CPU)
		f.add("Kernel", m.Kernel)
		f.add("Guest", m.Guest)
		f.add("Flushed", fmt.Sprint(m.Flushed))
	}
	for _, v := range d.Volumes {
		f.add("Volume", v.Name+", "+size(v.Size))
		for _, l := range v.Remote {
			f.add("  Remote", l.Repository+"@"+l.Digest+", "+size(l.Size))
		}
		for _, layer := range v.Layers {
			l := d.Layers[layer]
			f.add("  Layer", fmt.Sprintf("%s, %s in %s and %s", layer.Short(), size(l.Bytes), count(l.Extents, "extent"), count(l.Packs, "pack")))
		}
	}
	return f.String()
}

// fields builds lines of a label and a value, leaving out empty values.
type fields struct{ strings.Builder }

func (f *fields) add(label, value string) {
	if value != "" {
		fmt.Fprintf(f, "%-14s%s\n", label+":", printable(value))
	}
}

func (f *fields) pairs(label string, pairs map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		f.add(label, key+"="+pairs[key])
	}
}

func (f *fields) image(im *repo.Image) {
	f.add("Source", im.Source)
	f.add("Architecture", im.Architecture)
	f.add("User", im.User)
	f.add("WorkDir", im.WorkDir)
	if len(im.Entrypoint) > 0 {
		f.add("Entrypoint", fmt.Sprintf("%q", im.Entrypoint))
	}
	if len(im.Cmd) > 0 {
		f.add("Cmd", fmt.Sprintf("%q", im.Cmd))
	}
	for _, env := range im.Env {
		f.add("Env", env)
	}
}
