package cache_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"aenv/cache"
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

// This reads a volume through a cache. Only the first read needs the repository.
func Example() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)

	r := must(location.Init(ctx, filepath.Join(dir, "repo")))
	w := r.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	layer := w.NewLayer()
	check(layer.Write(0, []byte("hello")))
	volume := repo.Volume{Name: repo.RootVolume, Size: 1 << 20, Layers: []repo.Digest{must(layer.Finish())}}
	check(w.Flush())

	c := must(cache.Open(cache.Config{Dir: filepath.Join(dir, "cache"), Bytes: cache.MinBytes}, r))
	defer c.Close()
	stack := must(r.NewReader(c).Volume(ctx, volume))

	text := make([]byte, 5)
	err := stack.ReadAt(cache.NoFetch(ctx), text, 0)
	fmt.Println("a miss at first:", errors.Is(err, cache.ErrMiss))

	check(stack.ReadAt(ctx, text, 0))
	fmt.Printf("from the repository: %s\n", text)

	clear(text)
	check(stack.ReadAt(cache.NoFetch(ctx), text, 0))
	fmt.Printf("from the cache: %s\n", text)
	// Output:
	// a miss at first: true
	// from the repository: hello
	// from the cache: hello
}
