package obd

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	annotationPrefix = "containerd.io/snapshot/overlaybd/"
	digestKey        = annotationPrefix + "blob-digest"
	sizeKey          = annotationPrefix + "blob-size"
	fileSystemKey    = annotationPrefix + "blob-fs-type"
	versionKey       = annotationPrefix + "version"
	accelerationKey  = annotationPrefix + "acceleration-layer"

	turboArtifact = "application/vnd.containerd.overlaybd.turbo.v1+json"
)

var errTurbo = errors.New("this is a Turbo-OCI image, whose layers only index those of another: use that image, or its overlaybd-native form")

// Annotations mark a layer as native. fileSystem may be empty.
func Annotations(d v1.Descriptor, fileSystem string) map[string]string {
	a := map[string]string{digestKey: d.Digest.String(), sizeKey: strconv.FormatInt(d.Size, 10), versionKey: "0.1.0"}
	if fileSystem != "" {
		a[fileSystemKey] = fileSystem
	}
	return a
}

// IsNativeCopy reports whether a referrer is the native form of its subject.
func IsNativeCopy(referrer v1.Descriptor) bool {
	return referrer.ArtifactType == "application/vnd.containerd.overlaybd.native.v1+json" ||
		referrer.ArtifactType == "application/vnd.azure.artifact.streaming.v1"
}

// NativeLayers returns the layers that make an overlaybd-native image's device,
// lowest first, or none for an ordinary image. It refuses anything in between.
func NativeLayers(m *v1.Manifest) ([]v1.Descriptor, error) {
	layers := m.Layers
	if m.ArtifactType == turboArtifact || slices.ContainsFunc(layers, isTurbo) {
		return nil, errTurbo
	}
	if n := len(layers) - 1; n > 0 && layers[n].Annotations[accelerationKey] == "yes" {
		layers = layers[:n] // a prefetch trace
	}
	if !slices.ContainsFunc(layers, isNative) {
		return nil, nil
	}
	if len(layers) > MaxLayers {
		return nil, fmt.Errorf("%d overlaybd layers exceed the limit of %d", len(layers), MaxLayers)
	}
	for i, d := range layers {
		switch blob := d.Annotations[digestKey]; {
		case !isNative(d):
			return nil, fmt.Errorf("the image mixes overlaybd layers with ordinary ones, such as layer %d (%s)", i+1, d.Digest)
		case blob != "" && blob != d.Digest.String():
			return nil, fmt.Errorf("layer %d (%s) only points at the overlaybd blob %.100q, which is not supported", i+1, d.Digest, blob)
		case d.Digest.Algorithm != "sha256" || d.Size <= 0:
			return nil, fmt.Errorf("layer %d lacks a SHA-256 digest or a size", i+1)
		}
	}
	return layers, nil
}

func isTurbo(d v1.Descriptor) bool {
	for key := range d.Annotations {
		if strings.HasPrefix(key, annotationPrefix+"turbo-oci/") || strings.HasPrefix(key, annotationPrefix+"fastoci/") {
			return true
		}
	}
	return d.Annotations[versionKey] == "0.1.0-turbo.ociv1" || d.Annotations[versionKey] == "0.1.0-fastoci"
}

func isNative(d v1.Descriptor) bool {
	parts := strings.FieldsFunc(string(d.MediaType), func(r rune) bool { return strings.ContainsRune("./+", r) })
	return d.Annotations[digestKey] != "" || slices.Contains(parts, "overlaybd") || slices.Contains(parts, "zfile")
}
