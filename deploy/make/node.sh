#!/usr/bin/env bash
# Sets AENV_HOME up from AENV_KERNEL and AENV_BASE, then becomes the node.
# It runs as root. A downloaded Firecracker goes into DIR, or into the home.
# Usage: node.sh [DIR]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

bin/aenv-server setup --kernel "$AENV_KERNEL" --base "$AENV_BASE"
if [[ -z $(find_firecracker) ]] && bin/aenv-server check-kvm &>/dev/null; then
  deploy/firecracker.sh "${1:-${AENV_HOME:-/var/lib/aenv}/bin}"
  PATH=$PATH${1:+:$1}
fi
exec bin/aenv-server
