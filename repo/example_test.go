package repo_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"aenv/repo"
	"aenv/repo/location"
)

// must stands in for a program's own handling of errors.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// This stores a disk, adds a layer that changes one word of it, copies the result
// to another repository, and reads it there.
func Example() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	r := must(location.Init(ctx, filepath.Join(dir, "here"))) // or "s3://BUCKET/PREFIX?region=REGION"

	// A Writer keeps its work from garbage collection until it is closed, so names are set before that.
	w := r.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	disk := repo.Volume{Name: repo.RootVolume, Size: 1 << 30}
	change := func(name string, offset int64, text string) {
		layer := w.NewLayer()
		check(layer.Write(offset, []byte(text)))
		disk.Layers = append(disk.Layers, must(layer.Finish()))
		manifest := must(w.Commit(&repo.Manifest{Volumes: []repo.Volume{disk}}))
		must(r.SetName(ctx, repo.Ref{Name: name, Manifest: manifest}))
	}
	change("greeting:v1", 0, "hello, world")
	change("greeting:v2", 7, "guest")

	other := must(location.Init(ctx, filepath.Join(dir, "there")))
	must(repo.Copy(ctx, other, r, "greeting:v2", nil))

	// Reading goes from a name to its manifest, to a volume, to verified bytes.
	ref := must(other.Resolve(ctx, "greeting:v2"))
	volume, _ := must(other.Manifest(ctx, ref.Manifest)).Volume(repo.RootVolume)
	stack := must(other.NewReader(other).Volume(ctx, volume))
	text := make([]byte, 12)
	check(stack.ReadAt(ctx, text, 0))
	fmt.Printf("%s, from %d layers\n", text, len(volume.Layers))
	// Output: hello, guest, from 2 layers
}
