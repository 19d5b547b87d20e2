#!/usr/bin/env bash
# Runs a command, as root, with the E2B_* variables of a temporary node.
# Usage: demo-node.sh COMMAND...
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

if [[ $1 != --inside ]]; then
  AENV_HOME=$(mktemp -d /var/tmp/aenv-demo.XXXXXX)
  trap 'rm -rf --one-file-system "$AENV_HOME" "$AENV_HOME.out"' EXIT
  trap : INT
  AENV_HOME=$AENV_HOME AENV_LISTEN=127.0.0.1:0 deploy/isolate.sh "$0" --inside "$@"
  exit
fi
shift

printed=$AENV_HOME.out
(umask 077 && set -C && : >"$printed")
deploy/make/node.sh "$TOOLS" >>"$printed" &
node=$!
trap 'kill "$node" 2>/dev/null && wait "$node" || true' EXIT

variables() { grep -E '^export E2B_(API_URL|SANDBOX_URL|DOMAIN|API_KEY)=' "$printed"; }
until (($(variables | wc -l) >= 4)); do
  kill -0 "$node" 2>/dev/null || die "the node ended before it was ready"
  ((SECONDS < 900)) || die "the node was not ready after 15 minutes"
  sleep 0.1
done
eval "$(variables)"
"$@"
