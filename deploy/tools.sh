# shellcheck shell=bash
# The toolchains, tools and SDKs that the targets use, kept in AENV_CACHE.

TOOLS=$AENV_CACHE/tools

# not_older A B compares versions such as go1.26.0.
not_older() { [[ $(printf '%s\n' "$1" "$2" | sort -V | head -n1) == "$2" ]]; }

installed_go() { (cd / && GOTOOLCHAIN=local go env GOVERSION 2>/dev/null) || true; }

# fetch_go VERSION DIR downloads an official toolchain as the module it is
# published as. Any older Go can do that, and checks it against Go's checksum log.
fetch_go() {
  local module file
  command -v go >/dev/null || need_packages golang-go ca-certificates
  module=golang.org/toolchain@v0.0.1-$1.linux-$(dpkg --print-architecture)
  say "downloading $1"
  [[ $(cd / && go env GOSUMDB) != off ]] || die "GOSUMDB=off leaves a toolchain unverified; install $1 yourself"
  env -C / GOPATH="${2%/*}" GOMODCACHE="${2%/*}/modules" GOFLAGS=-modcacherw GOTOOLCHAIN=local GONOSUMDB=none \
    go mod download "$module"
  mv "${2%/*}/modules/$module" "$2"
  # A module can hold neither executable files nor other modules.
  chmod -R +x "$2/bin" "$2/pkg/tool"
  find "$2" -name _go.mod | while read -r file; do cp "$file" "${file%_go.mod}go.mod"; done
}

# need_go puts a Go that satisfies go.mod on PATH.
need_go() {
  local want
  [[ -z ${HAS_GO:-} ]] || return 0
  HAS_GO=1
  want=$(awk '$1 == "go" { v = "go" $2 } $1 == "toolchain" { v = $2 } END { print v }' "$ROOT/go.mod")
  if ! not_older "$(installed_go)" "$want"; then
    ensure "$TOOLS/go" "$want" fetch_go "$want"
    PATH=$TOOLS/go/bin:$PATH
    unset GOROOT
  fi
  # With the same flags everywhere, builds, linters and tests share what is compiled.
  export CGO_ENABLED=0 GOFLAGS='-mod=readonly -buildvcs=false -trimpath -tags=netgo,osusergo'
}

# need_rust puts on PATH a Rust that builds the iroh crate, with its linters.
need_rust() {
  local version=1.95.0
  need_packages ca-certificates gcc libc6-dev
  ! not_older "$(rustc -V 2>/dev/null)" "rustc 1.91" || return 0
  if command -v micromamba >/dev/null; then
    need_conda rust "rust=$version"
  else
    need_packages curl
    ensure "$TOOLS/rust" "rust=$version" "$ROOT/deploy/rust.sh" "$version"
  fi
  PATH=$TOOLS/rust/bin:$PATH
}

CRATE=$ROOT/p2p/internal/iroh
export CARGO_TARGET_DIR=$TOOLS/cargo

# build_iroh PROFILE RECIPE DIR
build_iroh() {
  need_rust
  say "building iroh, which takes some minutes the first time"
  RUSTFLAGS="--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" cargo build -q --locked --manifest-path "$CRATE/Cargo.toml" --profile "$1"
  install -Dt "$3/$2" "$CARGO_TARGET_DIR/$1/libaenv_iroh.a"
}

# need_iroh quick|release gives P2P to what Go builds from here on. The library's
# path changes with its source, since Go does not look inside it.
need_iroh() {
  local recipe
  need_go
  need_packages gcc libc6-dev
  recipe=$(cat "$CRATE"/{Cargo.*,src/*} | digest)
  ensure "$TOOLS/iroh-$1" "$recipe" build_iroh "$1" "$recipe"
  export CGO_ENABLED=1 CGO_LDFLAGS=-L$TOOLS/iroh-$1/$recipe GOFLAGS=$GOFLAGS,iroh
}

install_go_tool() {
  say "building $1"
  (cd / && CGO_ENABLED=0 GOBIN=${2%/*} go install "$1")
  local path=${1%@*}
  mv "${2%/*}/${path##*/}" "$2"
}

# need_go_tool PACKAGE@VERSION installs a program into TOOLS.
need_go_tool() {
  local path=${1%@*}
  ensure "$TOOLS/${path##*/}" "$1 $(go env GOVERSION)" install_go_tool "$1"
}

# need_s3 sets AENV_TEST_S3 to the S3 server of the tests and benchmarks.
need_s3() {
  need_go_tool github.com/versity/versitygw/cmd/versitygw@v1.8.0
  export AENV_TEST_S3=$TOOLS/versitygw
}

# need_registry puts docker-registry on PATH. Installing it would start a service.
need_registry() {
  ensure "$TOOLS/registry" "$(distro)" unpack_package docker-registry
  PATH=$TOOLS/registry/usr/bin:$PATH
}

# build_venv TARGET FILE... PATH
build_venv() {
  local python=python3 new=${*: -1} files=("${@:2:$#-2}")
  [[ $(distro) != "ubuntu 22.04" ]] || python=python3.11 # the oldest that the SDK supports
  need_packages "$python-venv" ca-certificates
  say "installing the Python packages of ${files[*]#"$ROOT"/}"
  "${VENV_PYTHON:-/usr/bin/$python}" -m venv "$new"
  "$new/bin/python" -m pip install -q --disable-pip-version-check "${files[@]/#/--requirement=}"
  # Its scripts name the directory, which is about to move.
  grep -rlIZF "$new" "$new/bin" | xargs -0 sed -i "s|$new|$1|g"
}

# need_venv NAME FILE... makes TOOLS/NAME a Python environment with these requirements.
# VENV_PYTHON names another interpreter than the distribution's.
need_venv() {
  ensure "$TOOLS/$1" "$({ distro && cat "${@:2}"; } | digest)" build_venv "$TOOLS/$1" "${@:2}"
}

# need_python sets PYTHON to an interpreter that has the SDK and the linters.
need_python() {
  need_venv venv "$ROOT/test/sdk/requirements.txt"
  export PYTHON=$TOOLS/venv/bin/python PYTHONDONTWRITEBYTECODE=1
}

# create_conda TARGET SPEC... PATH. An environment names its own directory,
# which is about to move.
create_conda() {
  local new=${*: -1} specs=("${@:2:$#-2}")
  command -v micromamba >/dev/null || die "${specs[*]} would come from conda-forge; install micromamba for that"
  say "installing ${specs[*]} from conda-forge"
  micromamba create -qy --root-prefix "${new%/*}/mamba" --prefix "$new" --relocate-prefix "$1" \
    --override-channels --channel conda-forge "${specs[@]}" >&2
}

# need_conda NAME SPEC... makes TOOLS/NAME an environment of conda-forge's packages.
need_conda() {
  ensure "$TOOLS/$1" "${*:2}" create_conda "$TOOLS/$1" "${@:2}"
}

# need_compat_python sets COMPAT_PYTHON to an interpreter that has Harbor and the
# code interpreter's SDK. Harbor needs Python 3.12.
need_compat_python() {
  local python=/usr/bin/python3
  need_packages python3
  if ! not_older "$($python -V)" "Python 3.12"; then
    need_conda python3.13 python=3.13
    python=$TOOLS/python3.13/bin/python
  fi
  VENV_PYTHON=$python need_venv compat "$ROOT/test/compat/requirements.txt"
  export COMPAT_PYTHON=$TOOLS/compat/bin/python
}

# download_wheels FILE PATH. The base image has the same Python as the host's distribution.
download_wheels() {
  need_packages python3-venv ca-certificates
  say "downloading the Python packages of ${1#"$ROOT"/}"
  /usr/bin/python3 -m venv "$2.venv"
  "$2.venv/bin/python" -m pip download -q --disable-pip-version-check --only-binary=:all: --requirement="$1" --dest="$2"
}

# need_wheels NAME FILE makes TOOLS/NAME a directory of what a guest needs to install these requirements.
need_wheels() {
  ensure "$TOOLS/$1" "$({ distro && cat "$2"; } | digest)" download_wheels "$2"
}

# need_golangci_lint sets GOLANGCI_LINT. Building it takes minutes.
need_golangci_lint() {
  local version=2.12.2
  if command -v micromamba >/dev/null; then
    need_conda linter "golangci-lint=$version"
    export GOLANGCI_LINT=$TOOLS/linter/bin/golangci-lint
  else
    need_go_tool "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
    export GOLANGCI_LINT=$TOOLS/golangci-lint
  fi
}

# usable_nodejs succeeds if the host's Node.js suits the SDK and runs TypeScript.
usable_nodejs() {
  command -v npm >/dev/null && not_older "$(node -p 'process.features.typescript ? process.versions.node : 0')" 22.19.0
} 2>/dev/null

# need_nodejs puts such a Node.js, and npm, on PATH.
need_nodejs() {
  local version=24.16.0
  ! usable_nodejs || return 0
  if command -v micromamba >/dev/null; then
    need_conda nodejs "nodejs=$version"
  else
    need_packages ca-certificates curl
    ensure "$TOOLS/nodejs" "nodejs=$version" "$ROOT/deploy/nodejs.sh" "$version"
  fi
  PATH=$TOOLS/nodejs/bin:$PATH
}

install_npm() {
  say "installing the E2B SDK for TypeScript, the E2B CLI and the TypeScript tools"
  mkdir "$1"
  cp "$ROOT"/test/sdk/ts/package{,-lock}.json "$1"
  (cd "$1" && npm ci --include=dev --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error >&2)
}

# need_typescript sets NODE_MODULES to the packages of test/sdk/ts.
need_typescript() {
  need_nodejs
  ensure "$TOOLS/npm" "$(cat "$ROOT"/test/sdk/ts/package{,-lock}.json | digest)" install_npm
  export NODE_MODULES=$TOOLS/npm/node_modules
}
