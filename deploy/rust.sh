#!/usr/bin/env bash
# Installs an official Rust release as DIR, once it matches its published
# checksum. AENV_RUST_URL names a mirror of the releases.
# Usage: rust.sh VERSION DIR
# shellcheck source=deploy/lib.sh
. "$(dirname "$0")/lib.sh"

(($# == 2)) || die "usage: $0 VERSION DIR"
name=rust-$1-$(uname -m)-unknown-linux-gnu
url=${AENV_RUST_URL:-https://static.rust-lang.org/dist}/$name.tar.gz

work=$(mktemp -d "${2%/*}/.rust.XXXXXX")
trap 'rm -rf "$work"' EXIT

say "downloading Rust $1"
for suffix in .sha256 ""; do
  curl -fsSL --connect-timeout 10 --speed-limit 1000 --speed-time 30 -o "$work/archive$suffix" "$url$suffix" ||
    die "cannot download $url$suffix; put Rust 1.91 or later, or micromamba, on PATH"
done

want=$(awk '{ print $1; exit }' "$work/archive.sha256")
got=$(sha256sum <"$work/archive" | cut -d' ' -f1)
[[ $got == "$want" ]] || die "$url has the checksum $got, not the published '$want'; nothing was installed"

tar -xzf "$work/archive" -C "$work" --no-same-owner
bash "$work/$name/install.sh" --prefix="$2" --without=rust-docs --disable-ldconfig >/dev/null
