#!/usr/bin/env bash
# make cross
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_go
GOOS=linux GOARCH=arm64 go build -o /dev/null ./...
GOOS=darwin GOARCH=arm64 go build -o /dev/null ./cmd/aenv ./cmd/aenv-repo
