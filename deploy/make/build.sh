#!/usr/bin/env bash
# make build
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

build
