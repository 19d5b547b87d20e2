#!/usr/bin/env bash
# make install
# shellcheck source=deploy/make/stage.sh
. "$(dirname "$0")/stage.sh"

target=${DESTDIR:-}${PREFIX:-/usr/local}
stage "$work"
ELEVATE=()
mkdir -p "$target" 2>/dev/null || true
[[ -w $target ]] || elevate "to install into $target"
"${ELEVATE[@]}" mkdir -p "$target"
# A running server keeps its old file.
"${ELEVATE[@]}" cp -RP --remove-destination "$work"/* "$target"
say "installed $VERSION in $target; \`sudo aenv-install\` makes a service of it"
