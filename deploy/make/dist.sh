#!/usr/bin/env bash
# make dist. ARCHES narrows it. The package for this host's own architecture has P2P.
# shellcheck source=deploy/make/stage.sh
. "$(dirname "$0")/stage.sh"

SOURCE_DATE_EPOCH=$(git log -1 --format=%ct 2>/dev/null || date +%s)
export SOURCE_DATE_EPOCH

# pack DIR makes a tarball that holds it.
pack() {
  tar -C "${1%/*}" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -c "${1##*/}" | gzip -n >"$work/dist/${1##*/}.tar.gz"
}

# package DIR ARCH makes a .deb of it.
package() {
  local root=$work/deb-$2
  install -Dt "$root/DEBIAN" deploy/debian/{postinst,prerm}
  mv "$1" "$root/usr"
  sed "s/@VERSION@/$VERSION/; s/@ARCH@/$2/; s/@SIZE@/$(du -sk "$root/usr" | cut -f1)/" deploy/debian/control >"$root/DEBIAN/control"
  dpkg-deb --root-owner-group -Zgzip --build "$root" "$work/dist/aenv_${VERSION}_$2.deb" >/dev/null
}

install -Dt "$work/dist" deploy/install.sh
for arch in ${ARCHES:-amd64 arm64}; do
  say "building for $arch"
  P2P=$([[ $arch != "$(go env GOHOSTARCH)" ]] || echo 1) GOARCH=$arch stage "$work/aenv-$VERSION-linux-$arch"
  pack "$work/aenv-$VERSION-linux-$arch"
  package "$work/aenv-$VERSION-linux-$arch" "$arch"
  GOOS=darwin GOARCH=$arch compile "$work/aenv-$VERSION-darwin-$arch/bin" aenv aenv-repo
  pack "$work/aenv-$VERSION-darwin-$arch"
done
(cd "$work/dist" && sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .)
rm -rf dist
mv "$work/dist" dist
ls dist
