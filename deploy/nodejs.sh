#!/usr/bin/env bash
# Unpacks an official Node.js release as DIR, once it matches its published
# checksum. AENV_NODEJS_URL names a mirror of the releases.
# Usage: nodejs.sh VERSION DIR
# shellcheck source=deploy/lib.sh
. "$(dirname "$0")/lib.sh"

(($# == 2)) || die "usage: $0 VERSION DIR"
archive=node-v$1-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/').tar.gz
url=${AENV_NODEJS_URL:-https://nodejs.org/dist}/v$1

work=$(mktemp -d "${2%/*}/.nodejs.XXXXXX")
trap 'rm -rf "$work"' EXIT

say "downloading Node.js $1"
for file in SHASUMS256.txt "$archive"; do
  curl -fsSL --connect-timeout 10 --speed-limit 1000 --speed-time 30 -o "$work/$file" "$url/$file" ||
    die "cannot download $url/$file; put Node.js 22.19 or later, or micromamba, on PATH"
done

want=$(awk -v name="$archive" '$2 == name { print $1 }' "$work/SHASUMS256.txt")
got=$(sha256sum <"$work/$archive" | cut -d' ' -f1)
[[ $got == "$want" ]] || die "$url/$archive has the checksum $got, not the published '$want'; nothing was installed"

tar -xzf "$work/$archive" -C "$work" --no-same-owner
mv -T "$work/${archive%.tar.gz}" "$2"
