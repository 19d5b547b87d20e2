#!/usr/bin/env bash
# make demo
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

if [[ -n ${E2B_API_URL:-} ]]; then
  # Without any one of these the SDK would turn to E2B's own service.
  for name in E2B_SANDBOX_URL E2B_DOMAIN E2B_API_KEY; do
    [[ -n ${!name:-} ]] || die "E2B_API_URL is set but $name is not; export all that the node prints, or none"
  done
  need_python
  exec "$PYTHON" test/sdk/demo.py
fi

need_node
need_python
elevate "to run a temporary node"
# Made here, so that it is the caller's and not root's.
log=$ROOT/demo.log
rm -f "$log"
: >"$log"
exec "${ELEVATE[@]}" deploy/make/demo-node.sh "$log" "$PYTHON" -B test/sdk/demo.py
