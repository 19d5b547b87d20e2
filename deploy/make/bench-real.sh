#!/usr/bin/env bash
# make bench-real
# Usage: [BASELINE=COMMIT|none] bench-real.sh qemu|firecracker [FLAG...]
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

PROJECT=(pandas==2.2.3 numpy==2.2.6 pytest==8.3.5)
WHEEL=PyYAML==6.0.2

# build_image FILE adds the project and the wheel to `base`, whose Python is the host's.
build_image() {
  local tree=${1%/*}/tree version
  version=$("$PYTHON" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  say "building an image with ${PROJECT[*]}"
  "$PYTHON" -m pip install -q --only-binary :all: --target "$tree/usr/local/lib/python$version/dist-packages" "${PROJECT[@]}"
  "$PYTHON" -m pip download -q --only-binary :all: --no-deps --dest "$tree/opt/wheels" "$WHEEL"
  cp "$ASSETS/rootfs.tar" "$1"
  tar -rf "$1" -C "$tree" --owner=1000 --group=1000 --numeric-owner "./usr/local/lib/python$version" ./opt/wheels
}

unset AENV_BASE
need_node
need_python
ensure "$ASSETS/pandas.tar" "$({ cat "$ASSETS/rootfs.tar.recipe" && echo "${PROJECT[*]} $WHEEL"; } | digest)" build_image
flags=()
if [[ ${BASELINE:=$RELEASE} != none ]]; then
  has_commit "$BASELINE" || die "this checkout has no commit $BASELINE; set BASELINE to another, or to none"
  need_release "$BASELINE"
  flags=(--baseline "$TOOLS/release/aenv-server")
fi
AENV_BASE=tar:$ASSETS/pandas.tar BENCH=real LAB_TIMEOUT=${LAB_TIMEOUT:-14400} exec deploy/make/bench.sh "$1" "${flags[@]}" "${@:2}"
