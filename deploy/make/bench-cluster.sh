#!/usr/bin/env bash
# make bench-cluster
# Usage: bench-cluster.sh [FLAG...]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

build
# /tmp may be memory, where etcd's writes would cost nothing.
TMPDIR=/var/tmp exec bin/aenv-bench cluster "$@"
