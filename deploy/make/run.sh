#!/usr/bin/env bash
# make run
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_node
elevate "to run the node, which mounts file systems and makes network devices"
exec "${ELEVATE[@]}" deploy/make/node.sh
