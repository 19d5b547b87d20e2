package overlaybd

import (
	"cmp"
	"context"
	"fmt"
	"strconv"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"aenv/repo"
)

// The repository remembers which blob a layer gave, in the annotations of a
// manifest that lists just that layer, and so is collected with it.
const (
	// writerVersion changes whenever the blobs of an earlier one should not be reused.
	writerVersion = 1

	keyAnnotation    = "aenv.overlaybd.key"
	digestAnnotation = "aenv.overlaybd.digest"
	sizeAnnotation   = "aenv.overlaybd.size"
)

// blobKey names the blob of a volume's highest layer. The lower ones count too, as
// they show through where a sector or a gap is filled in.
func blobKey(view repo.Volume, compression Compression) string {
	text := fmt.Appendln(nil, view.Size, view.Layers)
	for _, l := range view.Remote {
		text = fmt.Appendln(text, l.Digest)
	}
	return fmt.Sprintf("overlaybd-blob-v%d-%s-%s", writerVersion, cmp.Or(compression, LZ4), repo.Sum(text).Hex())
}

// rememberBlob may fail unnoticed: publishing needs only read access.
func rememberBlob(ctx context.Context, r *repo.Repo, view repo.Volume, key string, d v1.Descriptor) {
	w := r.NewWriter(ctx, repo.WriterOptions{})
	defer w.Close()
	digest, err := w.Commit(&repo.Manifest{
		Volumes:     []repo.Volume{{Name: "source", Size: view.Size, Layers: view.Layers[max(0, len(view.Layers)-1):]}},
		Annotations: map[string]string{keyAnnotation: key, digestAnnotation: d.Digest.String(), sizeAnnotation: strconv.FormatInt(d.Size, 10)},
	})
	if err == nil {
		_ = r.Remember(ctx, key, digest)
	}
}

func recallBlob(ctx context.Context, r *repo.Repo, key string) (v1.Descriptor, bool) {
	manifest, err := r.Recall(ctx, key)
	if err != nil {
		return v1.Descriptor{}, false
	}
	m, err := r.Manifest(ctx, manifest)
	if err != nil || m.Annotations[keyAnnotation] != key {
		return v1.Descriptor{}, false
	}
	digest, digestErr := repo.ParseDigest(m.Annotations[digestAnnotation])
	size, sizeErr := strconv.ParseInt(m.Annotations[sizeAnnotation], 10, 64)
	return layerDescriptor(digest, size), digestErr == nil && sizeErr == nil
}
