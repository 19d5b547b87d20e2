# shellcheck shell=bash disable=SC2154 # test-ship.sh sets work
# The checks of the image, the Compose stack and the Kubernetes manifests.

# need_image builds the Dockerfile with podman, on a base of this host's own packages. The
# build borrows the host's certificates, toolchains and their caches.
need_image() {
  [[ -z ${HAS_IMAGE:-} ]] || return 0
  HAS_IMAGE=1
  need_packages podman buildah runc netavark aardvark-dns iptables
  need_rust
  export CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
  printf '%s\n' '[containers]' "default_ulimits = ['nofile=$(ulimit -Hn):$(ulimit -Hn)', 'nproc=4096:4096']" \
    '[engine]' 'runtime = "runc"' 'cgroup_manager = "cgroupfs"' 'events_logger = "file"' "tmp_dir = '$work/libpod'" \
    '[network]' 'network_backend = "netavark"' "network_config_dir = '$work/networks'" >"$CONTAINERS_CONF"
  printf '%s\n' '[storage]' 'driver = "overlay"' "graphroot = '$work/containers'" "runroot = '$work/run'" \
    '[storage.options.overlay]' 'skip_mount_home = "true"' >"$CONTAINERS_STORAGE_CONF"
  ensure "$TOOLS/container-base" "$(distro)" bootstrap ca-certificates
  tar -C "$TOOLS/container-base" -c . | podman import -q - localhost/base >/dev/null
  local dir lent=() goroot
  goroot=$(go env GOROOT)
  for dir in "$goroot" "$TOOLS" "$(go env GOMODCACHE)" "$(go env GOCACHE)" "$HOME/.cargo" "$HOME/.rustup"; do
    [[ ! -d $dir ]] || lent+=(-v "$dir:$dir")
  done
  printf '%s\n' '#!/bin/sh' "exec '$goroot/bin/go' \"\$@\"" | install /dev/stdin "$work/go"
  cp /etc/ssl/certs/ca-certificates.crt "$work/certificates"
  podman build -q --network=host --pull=never -t localhost/aenv --build-arg BASE=localhost/base --build-arg AENV_FIRECRACKER_URL=http://127.0.0.1:1 \
    "${lent[@]}" -v "$work/go:/usr/local/bin/go:ro" -v "$work/certificates:/etc/ssl/certs/host.pem:ro" . >/dev/null
}

check_image() {
  need_image
  PYTHON=$PYTHON deploy/isolate.sh --offline test/ship/inside.sh from_image
}

check_compose() {
  need_image
  need_conda compose docker-compose
  PYTHON=$PYTHON PATH=$TOOLS/compose/bin:$PATH SOCKET=$work/podman.sock deploy/isolate.sh --offline test/ship/inside.sh from_compose
}

check_kubernetes() {
  need_conda kubernetes kubernetes-server kubernetes-client etcd
  need_packages openssl
  cp -r deploy/kubernetes "$work"
  PATH=$TOOLS/kubernetes/bin:$PATH deploy/isolate.sh --offline env -C "$work/kubernetes" "$ROOT/test/ship/inside.sh" from_manifests
}
