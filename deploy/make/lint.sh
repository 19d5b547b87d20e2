#!/usr/bin/env bash
# make lint. Every check runs, even after one has failed.
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_packages ca-certificates rsync shellcheck
need_go
need_golangci_lint
need_python
need_venv interpreter-types "$ROOT/test/compat/types.txt"
need_typescript
need_rust
need_iroh quick

failed=()
check() {
  say "checking: $1"
  "${@:2}" || failed+=("$1")
}

# golangci-lint's cache holds paths, and a finding loses its nolint comment once its checkout
# has gone. So every checkout is linted in the same place.
lint_go() (
  own_dir "$TOOLS/lint"
  exec {lock}<"$TOOLS/lint"
  flock "$lock"
  rsync -a --delete --exclude={/.git,/bin,/dist} ./ "$TOOLS/lint/source"
  env -C "$TOOLS/lint/source" GOLANGCI_LINT_CACHE="$TOOLS/lint/cache" "$GOLANGCI_LINT" run --allow-parallel-runners ./...
)

# Tests need no annotations. test-compat.sh checks the part that needs Harbor.
mapfile -t typed < <(find . -name '.?*' -prune -o -path ./templates -prune -o -path ./python/aenv/harbor -prune -o -name '*.py' ! -name 'test_*.py' ! -name conftest.py -print)

# Node.js finds packages only above the source, so TypeScript is checked in a copy.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r test/sdk/ts "$scratch/ts"
cp -r server/internal/page/static "$scratch/ts/page"
ln -sfT "$NODE_MODULES" "$scratch/ts/node_modules"

mapfile -t scripts < <(grep -rlIE --exclude-dir={.git,bin} '^#!.*\b(ba)?sh$|^# shellcheck shell=' --exclude='*.'{go,md,py,ts,txt} .)

check shellcheck shellcheck -x "${scripts[@]}"
check "ruff check" "$PYTHON" -m ruff check -q --no-cache .
check "ruff format" "$PYTHON" -m ruff format -q --no-cache --diff --exclude '*.md' .
check mypy "$PYTHON" -m mypy --strict --cache-dir=/dev/null "${typed[@]}"
check "mypy of the code interpreter" "$PYTHON" -m mypy --strict --cache-dir=/dev/null \
  --python-executable "$TOOLS/interpreter-types/bin/python" templates/code-interpreter-v1/server
check tsc "$NODE_MODULES/.bin/tsc" --project "$scratch/ts"
check "tsc of the page" "$NODE_MODULES/.bin/tsc" --allowJs --checkJs --strict --noEmit --target es2024 --types '' server/internal/page/static/page.js
check biome env -C "$scratch/ts" "$NODE_MODULES/.bin/biome" check --error-on-warnings
check rustfmt cargo fmt --check --manifest-path "$CRATE/Cargo.toml"
check clippy env CARGO_TARGET_DIR="$TOOLS/clippy" cargo clippy -q --locked --manifest-path "$CRATE/Cargo.toml" --profile quick -- -D warnings
check "go vet without P2P" go vet -tags=netgo,osusergo ./p2p/...
check "go vet" go vet ./...
check golangci-lint lint_go

((${#failed[@]} == 0)) || die "FAILED: $(IFS=, && echo "${failed[*]}")"
