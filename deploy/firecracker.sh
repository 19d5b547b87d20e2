#!/usr/bin/env bash
# Installs the pinned official Firecracker release as DIR/firecracker and DIR/jailer.
# A failed download installs nothing and is no error, since QEMU can stand in;
# a wrong checksum is one. AENV_FIRECRACKER_URL names a mirror of the releases.
# Usage: firecracker.sh DIR
# shellcheck source=deploy/lib.sh
. "$(dirname "$0")/lib.sh"

(($# == 1)) || die "usage: $0 DIR"
dir=$1
[[ ! -x $dir/firecracker ]] || exit 0

version=v1.16.1
release=$version-$(uname -m)
archive=firecracker-$release.tgz
url=${AENV_FIRECRACKER_URL:-https://github.com/firecracker-microvm/firecracker/releases/download}/$version

own_dir "$dir"
work=$(mktemp -d "$dir/.firecracker.XXXXXX")
trap 'rm -rf "$work"' EXIT

for file in "$archive.sha256.txt" "$archive"; do
  if ! why=$(curl -fsSL --connect-timeout 10 --speed-limit 1000 --speed-time 30 -o "$work/$file" "$url/$file" 2>&1); then
    say "Firecracker is not installed, which leaves QEMU: cannot download $url/$file (${why%%$'\n'*})"
    exit 0
  fi
done

want=$(awk '{ print $1; exit }' "$work/$archive.sha256.txt")
got=$(sha256sum <"$work/$archive" | cut -d' ' -f1)
[[ $got == "$want" ]] || die "$url/$archive has the checksum $got, not the published '$want'; nothing was installed"

for name in firecracker jailer; do
  tar -xzOf "$work/$archive" "release-$release/$name-$release" >"$work/$name" ||
    die "$url/$archive holds no $name; nothing was installed"
  chmod 755 "$work/$name"
  sync "$work/$name"
done
mv -fT "$work/jailer" "$dir/jailer"
mv -fT "$work/firecracker" "$dir/firecracker"
say "installed Firecracker $version and its jailer in $dir"
