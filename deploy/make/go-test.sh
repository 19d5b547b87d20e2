#!/usr/bin/env bash
# Prints the events of `go test -json`. --all runs every package: those of server/ under
# the race detector, where they must cover enough of it.
# Usage: go-test.sh [--all] GO-TEST-ARGUMENT...
set -euo pipefail

LEAST_COVERAGE=70

test_server() {
  go test -json "$@" -race -coverprofile="$work/profile" \
    -coverpkg="$(go list ./server/... | grep -v /sandboxtest | paste -sd,)" ./server/... || return
  go tool cover -func="$work/profile" | awk -v least="$LEAST_COVERAGE" '
    END { if ($3 + 0 < least) { print "FAILED: the tests cover " $3 " of server/, and must cover " least "%" >"/dev/stderr"; exit 1 } }'
}

# The end-to-end tests take longest, and at first leave a core idle. The others take turns on it.
test_all() {
  local status=0 others end_to_end
  go test -json "$@" ./test/e2e >"$work/events" &
  end_to_end=$!
  mapfile -t others < <(go list ./... | grep -vE '^aenv/(server|test/e2e$)')
  go test -json "$@" -p="$(nproc)" ./test/chaos "${others[@]}" || status=$?
  test_server "$@" -p="$(nproc)" || status=$?
  wait "$end_to_end" || status=$?
  cat "$work/events"
  return "$status"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go build -o "$work/skips" ./test/skips
if [[ $1 == --all ]]; then test_all "${@:2}"; else go test -json "$@"; fi | "$work/skips"
