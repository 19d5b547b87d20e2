#!/usr/bin/env bash
# make bench-cold
# Usage: bench-cold.sh [FLAG...]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_node
need_s3
elevate "to run the benchmark's nodes"
exec "${ELEVATE[@]}" deploy/isolate.sh --offline env AENV_TEST_S3="$AENV_TEST_S3" \
  bin/aenv-bench cold --kernel "$AENV_KERNEL" --base "$AENV_BASE" "$@"
