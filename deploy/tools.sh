# shellcheck shell=bash
# The Go toolchain, Go tools and the Python environment, kept in AENV_CACHE.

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
  want=$(awk '$1 == "go" { v = "go" $2 } $1 == "toolchain" { v = $2 } END { print v }' "$ROOT/go.mod")
  if ! not_older "$(installed_go)" "$want"; then
    ensure "$TOOLS/go" "$want" fetch_go "$want"
    PATH=$TOOLS/go/bin:$PATH
    unset GOROOT
  fi
  export CGO_ENABLED=0
}

install_go_tool() {
  say "building $1"
  (cd / && GOBIN=${2%/*} go install "$1")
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

unpack_registry() {
  apt_update
  say "downloading docker-registry"
  (cd "${1%/*}" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" docker-registry)
  dpkg-deb -x "${1%/*}"/docker-registry_*.deb "$1"
}

# need_registry puts docker-registry on PATH. Installing it would start a service.
need_registry() {
  ensure "$TOOLS/registry" "$(distro)" unpack_registry
  PATH=$TOOLS/registry/usr/bin:$PATH
}

build_venv() {
  local python=python3
  [[ $(distro) != "ubuntu 22.04" ]] || python=python3.11 # the oldest that the SDK supports
  need_packages "$python-venv" ca-certificates
  say "installing the E2B SDK and the Python tools"
  "/usr/bin/$python" -m venv "$1"
  "$1/bin/python" -m pip install -q --disable-pip-version-check -r "$ROOT/test/sdk/requirements.txt"
  # Its scripts name the directory, which is about to move.
  grep -rlIZF "$1" "$1/bin" | xargs -0 sed -i "s|$1|$TOOLS/venv|g"
}

# need_python sets PYTHON to an interpreter that has the SDK and the linters.
need_python() {
  ensure "$TOOLS/venv" "$({ distro && cat "$ROOT/test/sdk/requirements.txt"; } | digest)" build_venv
  export PYTHON=$TOOLS/venv/bin/python PYTHONDONTWRITEBYTECODE=1
}
