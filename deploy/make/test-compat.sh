#!/usr/bin/env bash
# make test-compat
# Usage: [RUN=REGEXP] test-compat.sh
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

need_compat_python
need_wheels interpreter-wheels "$ROOT/templates/code-interpreter-v1/requirements.txt"
env -C python "$COMPAT_PYTHON" -m mypy --strict --cache-dir=/dev/null aenv

export AENV_TEST_COMPAT_PYTHON=$COMPAT_PYTHON AENV_TEST_WHEELS=$TOOLS/interpreter-wheels
PKG=./test/e2e RUN=${RUN:-^TestCompat} exec deploy/make/test.sh qemu -timeout=1h
