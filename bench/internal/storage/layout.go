package storage

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// layout is the directory of an OCI layout that is being written.
type layout string

// writeLayout writes one image, with uncompressed layers.
func writeLayout(dir string, layers [][]file) error {
	l := layout(dir)
	if err := os.MkdirAll(l.blob(""), 0o755); err != nil {
		return err
	}
	version := specs.Versioned{SchemaVersion: 2}
	manifest := oci.Manifest{Versioned: version, MediaType: oci.MediaTypeImageManifest}
	config := oci.Image{Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH}, RootFS: oci.RootFS{Type: "layers"}}
	for _, files := range layers {
		d, err := l.addLayer(files)
		if err != nil {
			return err
		}
		manifest.Layers, config.RootFS.DiffIDs = append(manifest.Layers, d), append(config.RootFS.DiffIDs, d.Digest)
	}
	var err error
	if manifest.Config, err = l.addJSON(oci.MediaTypeImageConfig, config); err != nil {
		return err
	}
	top, err := l.addJSON(oci.MediaTypeImageManifest, manifest)
	if err != nil {
		return err
	}
	for name, value := range map[string]any{
		oci.ImageIndexFile:  oci.Index{Versioned: version, Manifests: []oci.Descriptor{top}},
		oci.ImageLayoutFile: oci.ImageLayout{Version: oci.ImageLayoutVersion},
	} {
		data, err := json.Marshal(value)
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, name), data, 0o644)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l layout) blob(name string) string {
	return filepath.Join(string(l), oci.ImageBlobsDir, "sha256", name)
}

func (l layout) addLayer(files []file) (oci.Descriptor, error) {
	sum, temp := digest.SHA256.Digester(), l.blob("new")
	if err := writeTar(temp, sum.Hash(), 1, func(int) []file { return files }); err != nil {
		return oci.Descriptor{}, err
	}
	info, err := os.Stat(temp)
	if err != nil {
		return oci.Descriptor{}, err
	}
	d := oci.Descriptor{MediaType: oci.MediaTypeImageLayer, Digest: sum.Digest(), Size: info.Size()}
	return d, os.Rename(temp, l.blob(d.Digest.Encoded()))
}

func (l layout) addJSON(mediaType string, value any) (oci.Descriptor, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return oci.Descriptor{}, err
	}
	d := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	return d, os.WriteFile(l.blob(d.Digest.Encoded()), data, 0o644)
}
