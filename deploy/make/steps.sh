# shellcheck shell=bash
# The steps that the Makefile's targets share.
# shellcheck source=deploy/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../lib.sh"
# shellcheck source=deploy/tools.sh
. "$ROOT/deploy/tools.sh"
cd "$ROOT" || exit

# Under `sudo -E`, root's caches must not land in the user's home.
if ((EUID == 0)) && [[ ! -O ${HOME:-} ]]; then
  export HOME=~root
fi

NODE_PACKAGES=(ca-certificates curl e2fsprogs fuse3 iproute2 qemu-system-x86)

# build puts all programs into bin/. The same source gives the same bytes, so
# that a rebuild does not change what guests boot.
build() {
  local dir others=()
  need_go
  [[ -z ${P2P:-} || $CGO_ENABLED == 1 ]] || need_iroh release
  for dir in cmd/*; do
    [[ $dir == cmd/aenv-guest ]] || others+=("./$dir")
  done
  go build -o bin/ "${others[@]}"
  CGO_ENABLED=0 go build -ldflags='-s -w' -o bin/ ./cmd/aenv-guest
  ((EUID)) || chown -R --reference=. bin
}

# need_node sets up a host to run a node, and sets AENV_KERNEL and
# AENV_BASE to what its guests boot.
need_node() {
  need_packages "${NODE_PACKAGES[@]}"
  build
  [[ -n ${AENV_KERNEL:-} ]] || deploy/assets.sh "$ASSETS" kernel
  [[ -n ${AENV_BASE:-} ]] || deploy/assets.sh "$ASSETS" rootfs
  export AENV_KERNEL=${AENV_KERNEL:-$ASSETS/kernel}
  export AENV_BASE=${AENV_BASE:-tar:$ASSETS/rootfs.tar}
}

# find_firecracker prints the Firecracker that a node would use, if any.
find_firecracker() {
  local own=${AENV_HOME:-/var/lib/aenv}/bin/firecracker
  if [[ -n ${AENV_FIRECRACKER:-} ]]; then
    echo "$AENV_FIRECRACKER"
  elif ! command -v firecracker && [[ -x $own ]]; then
    echo "$own"
  fi
}

# need_firecracker sets AENV_FIRECRACKER to a program, or fails.
need_firecracker() {
  local found
  found=$(find_firecracker)
  if [[ -z $found ]]; then
    deploy/firecracker.sh "$TOOLS"
    found=$TOOLS/firecracker
  fi
  found=$(command -v "$found") || true
  [[ -f $found && -x $found ]] ||
    die "FAILED: this needs Firecracker; put it on PATH, or set AENV_FIRECRACKER to the program"
  AENV_FIRECRACKER=$(realpath "$found")
  export AENV_FIRECRACKER
}

# use_lab succeeds, with the lab built, unless a guest really boots on KVM here.
use_lab() {
  if [[ -z ${LAB:-} && -e /dev/kvm ]]; then
    local probe=(env "AENV_HOME=$AENV_CACHE/kvm-check" bin/aenv-server)
    elevate "to find out whether KVM works"
    "${ELEVATE[@]}" "${probe[@]}" setup --kernel "$AENV_KERNEL" --base "$AENV_BASE" >&2 || exit
    "${ELEVATE[@]}" "${probe[@]}" check-kvm >&2 && return 1
  fi
  say "running in the lab, an emulated machine with KVM; its timings count only as ratios"
  test/lab/build >/dev/null || exit
}

# RELEASE is the last release, whose programs, users and data must keep working.
export RELEASE=6385af1

build_release() {
  say "building $1 to compare with"
  mkdir -p "$2/source"
  git archive "$1" | tar -xC "$2/source"
  go build -C "$2/source" -o "$2/" ./cmd/aenv ./cmd/aenv-repo ./cmd/aenv-server
  CGO_ENABLED=0 go build -C "$2/source" -ldflags='-s -w' -o "$2/" ./cmd/aenv-guest
}

has_commit() { git rev-parse --verify -q "$1^{commit}" &>/dev/null; }

# need_release COMMIT puts that commit's programs, and its source, into TOOLS/release.
need_release() { ensure "$TOOLS/release" "$(git rev-parse "$1^{commit}")" build_release "$1"; }
