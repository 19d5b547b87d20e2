#!/usr/bin/env bash
# Runs a command, as root, where it leaves no process or mount behind.
# Usage: isolate.sh [--offline] [--read-only DIR]... COMMAND...
#   --offline    give it a network with nothing but loopback
#   --read-only  keep it from writing to DIR
set -euo pipefail

if (($$ != 1)) || [[ $1 != --inside ]]; then
  flags=(--pid --fork --kill-child --mount-proc)
  [[ $1 != --offline ]] || flags+=(--net)
  exec unshare "${flags[@]}" "$0" --inside "$@"
fi
shift

if [[ $1 == --offline ]]; then
  ip link set lo up
  shift
fi
while [[ $1 == --read-only ]]; do
  mount --bind -o ro "$2" "$2"
  shift 2
done
cd "$PWD" # through the new mounts

# This shell stays as process 1, to reap orphans and to wait out a Ctrl-C.
trap : INT
"$@"
