#!/usr/bin/env bash
# make bench-storage
# Usage: bench-storage.sh [FLAG...]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_packages ca-certificates e2fsprogs
build
deploy/assets.sh "$ASSETS" rootfs
need_s3
need_go_tool github.com/restic/restic/cmd/restic@v0.18.1
# /tmp may be memory, and mke2fs is not on an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin exec bin/aenv-bench storage --rootfs "$ASSETS/rootfs.tar" \
  --restic "$TOOLS/restic" --dir /var/tmp "$@"
