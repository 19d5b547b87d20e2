#!/usr/bin/env bash
# make test-harnesses
# Usage: [RUN=REGEXP] test-harnesses.sh
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

GUEST_PACKAGES=(pytest==9.2.0 swe-rex==1.4.0)

# install_for_guests DIR. The Python of `base` is the host's.
install_for_guests() {
  "$TOOLS/harnesses/bin/python" -m pip install -q --disable-pip-version-check --target "$1" "${GUEST_PACKAGES[@]}"
  sed -i '1s|.*|#!/usr/bin/python3|' "$1"/bin/*
}

need_venv harnesses "$ROOT/test/harnesses/requirements.txt"
ensure "$TOOLS/harness-packages" "$(distro) ${GUEST_PACKAGES[*]}" install_for_guests
need_conda docker-cli docker-cli=29.5.2

export AENV_TEST_HARNESSES=$TOOLS/harnesses AENV_TEST_HARNESS_PACKAGES=$TOOLS/harness-packages PATH=$TOOLS/docker-cli/bin:$PATH
FORMAT=standard-verbose PKG=./test/e2e RUN=${RUN:-^TestEngine} exec deploy/make/test.sh qemu
