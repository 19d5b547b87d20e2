#!/usr/bin/env bash
# make bench-disk
# Usage: [LAB=1] bench-disk.sh [FLAG...]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

build
if [[ -n ${LAB:-} ]]; then
  say "running in the lab, an emulated machine with ublk; its timings count only as ratios"
  exec test/lab/run bin/aenv-bench disk --size 16 --rounds 3 "$@"
fi
elevate "to run the benchmark's block server"
exec "${ELEVATE[@]}" deploy/isolate.sh --offline bin/aenv-bench disk "$@"
