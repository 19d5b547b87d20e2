#!/usr/bin/env bash
# Readies an installed node, as root. It does only what has not been done.
# Usage: prepare.sh [host|home]...
#   host  installs a node's packages, and builds what guests boot from
#   home  fills AENV_HOME from that, and adds Firecracker if KVM works
# shellcheck source=deploy/lib.sh
. "$(dirname "$0")/lib.sh"

(($#)) || set -- host home
for step; do
  case $step in
  host)
    need_packages ca-certificates curl fuse3
    [[ $(uname -m) != x86_64 ]] || need_packages qemu-system-x86
    [[ -n ${AENV_KERNEL:-} ]] || "$ROOT/deploy/assets.sh" "$ASSETS" kernel
    [[ -n ${AENV_BASE:-} ]] || "$ROOT/deploy/assets.sh" "$ASSETS" rootfs
    ;;
  home)
    "$ROOT/aenv-server" setup --kernel "${AENV_KERNEL:-$ASSETS/kernel}" --base "${AENV_BASE:-tar:$ASSETS/rootfs.tar}"
    if [[ -n ${AENV_FIRECRACKER:-} ]] || command -v firecracker >/dev/null; then
      continue
    elif why=$("$ROOT/aenv-server" check-kvm 2>&1); then
      "$ROOT/deploy/firecracker.sh" "${AENV_HOME:-/var/lib/aenv}/bin"
    else
      say "Firecracker cannot run here, which leaves QEMU (${why#aenv-server: })"
    fi
    ;;
  *) die "unknown step '$step': there are host and home" ;;
  esac
done
