#!/usr/bin/env bash
# Prints the events of `go test -json`. With --and-server, the tests of server/ run beside
# the others, under the race detector, and must cover enough of it.
# Usage: go-test.sh [--and-server] GO-TEST-ARGUMENT...
set -euo pipefail

LEAST_COVERAGE=70

test_server() {
  go test -json -count=1 -vet=off -timeout=30m -race -coverprofile="$work/profile" \
    -coverpkg="$(go list ./server/... | grep -v /sandboxtest | paste -sd,)" ./server/... >"$work/events" || return
  go tool cover -func="$work/profile" | awk -v least="$LEAST_COVERAGE" '
    END { if ($3 + 0 < least) { print "FAILED: the tests cover " $3 " of server/, and must cover " least "%" >"/dev/stderr"; exit 1 } }'
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go build -o "$work/skips" ./test/skips
{
  status=0 server=
  if [[ $1 == --and-server ]]; then
    shift
    test_server &
    server=$!
  fi
  go test -json "$@" || status=$?
  if [[ -n $server ]]; then
    wait "$server" || status=$?
    cat "$work/events"
  fi
  exit "$status"
} | "$work/skips"
