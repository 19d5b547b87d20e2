package image

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

var (
	architectureAliases = map[string]string{"x86_64": "amd64", "aarch64": "arm64"}
	baseVariants        = map[string]string{"amd64": "v1", "arm64": "v8", "arm": "v7"}
)

func parsePlatform(s string) (v1.Platform, error) {
	parts := strings.Split(cmp.Or(s, "linux/"+runtime.GOARCH), "/")
	if len(parts) < 2 || len(parts) > 3 || slices.Contains(parts, "") {
		return v1.Platform{}, fmt.Errorf("platform %q is not OS/ARCH or OS/ARCH/VARIANT, such as linux/amd64", s)
	}
	return normalize(v1.Platform{OS: parts[0], Architecture: parts[1], Variant: strings.Join(parts[2:], "")}), nil
}

func normalize(p v1.Platform) v1.Platform {
	p.Architecture = cmp.Or(architectureAliases[p.Architecture], p.Architecture)
	if p.Variant == baseVariants[p.Architecture] {
		p.Variant = ""
	}
	return p
}

func variant(p v1.Platform) string { return cmp.Or(p.Variant, baseVariants[p.Architecture]) }

// runsOn reports whether an image built for p suits want: an older variant does.
func runsOn(p, want v1.Platform) bool {
	p = normalize(p)
	return p.OS == want.OS && p.Architecture == want.Architecture && variant(p) <= variant(want)
}
