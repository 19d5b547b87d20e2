#!/usr/bin/env bash
# make lint. Every check runs, even after one has failed.
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_packages ca-certificates shellcheck
need_go
need_go_tool github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
need_python
export GOFLAGS='-mod=readonly -buildvcs=false'

failed=()
check() {
  say "checking: $1"
  "${@:2}" || failed+=("$1")
}

mapfile -t scripts < <(grep -rlIE '^#!.*\b(ba)?sh$|^# shellcheck shell=' .ci deploy test)
mapfile -t typed < <(find test/sdk -name '*.py' ! -name 'test_*.py')
portable=()
for dir in cmd/*; do
  [[ $dir != cmd/aenv && $dir != cmd/aenv-repo ]] || portable+=("./$dir")
done

check shellcheck shellcheck -x "${scripts[@]}"
check "ruff check" "$PYTHON" -m ruff check -q --no-cache test/sdk
check "ruff format" "$PYTHON" -m ruff format -q --no-cache --diff test/sdk
check mypy "$PYTHON" -m mypy --strict --cache-dir=/dev/null "${typed[@]}"
check "go vet" go vet ./...
check golangci-lint "$TOOLS/golangci-lint" run --allow-parallel-runners ./...
check "linux/arm64 build" env GOOS=linux GOARCH=arm64 go build -o /dev/null ./...
check "darwin/arm64 build" env GOOS=darwin GOARCH=arm64 go build -o /dev/null "${portable[@]}"

((${#failed[@]} == 0)) || die "FAILED: $(IFS=, && echo "${failed[*]}")"
