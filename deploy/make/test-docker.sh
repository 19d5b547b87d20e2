#!/usr/bin/env bash
# make test-docker
# Usage: [RUN=REGEXP] test-docker.sh
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

# download_packages PACKAGES DIR makes a flat apt repository of what `base` lacks for them.
download_packages() {
  local packages
  read -ra packages <<<"$1"
  mkdir -p "$2/partial"
  tar -xOf "$ASSETS/rootfs.tar" ./var/lib/dpkg/status >"$2/status"
  apt-get install -qq --download-only --no-install-recommends -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State::status="$2/status" -o Dir::Cache::archives="$2" "${packages[@]}"
  (cd "$2" && apt-ftparchive packages . >Packages)
}

need_packages apt-utils buildah
deploy/assets.sh "$ASSETS" rootfs
apt_update
ensure "$TOOLS/guest-packages" "$(cat "$ASSETS/rootfs.tar.recipe")" download_packages 'docker.io ~n^docker-cli$|~n^docker-compose$|~n^docker-compose-v2$ podman systemd'
need_compat_python

export AENV_TEST_COMPAT_PYTHON=$COMPAT_PYTHON AENV_TEST_PACKAGES=$TOOLS/guest-packages
PKG=./test/e2e RUN=${RUN:-^TestDocker} exec deploy/make/test.sh qemu -timeout=2h
