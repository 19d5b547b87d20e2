#!/usr/bin/env bash
# The image's command. Without arguments it is a node, which first fills its home.
set -euo pipefail
(($#)) || /usr/local/lib/aenv/deploy/prepare.sh home
exec aenv-server "$@"
