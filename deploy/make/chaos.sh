#!/usr/bin/env bash
# make chaos
# Usage: [SEED=N] [ROUNDS=N] [CYCLES=N] [RUN=REGEXP] chaos.sh
# shellcheck source=deploy/make/steps.sh
. "$(dirname "$0")/steps.sh"

export AENV_CHAOS_SEED=${SEED:-$RANDOM} AENV_CHAOS_ROUNDS=${ROUNDS:-1} AENV_CHAOS_CYCLES=${CYCLES:-1000}
for setting in "$AENV_CHAOS_SEED" "$AENV_CHAOS_ROUNDS" "$AENV_CHAOS_CYCLES"; do
  [[ $setting =~ ^(0|[1-9][0-9]{0,8})$ ]] || die "SEED, ROUNDS and CYCLES must be whole numbers, not '$setting'"
done
say "SEED=$AENV_CHAOS_SEED ROUNDS=$AENV_CHAOS_ROUNDS CYCLES=$AENV_CHAOS_CYCLES"
minutes=$((20 + 40 * AENV_CHAOS_ROUNDS + AENV_CHAOS_CYCLES / 25))
PKG=./test/chaos FORMAT=standard-verbose exec deploy/make/test.sh qemu "-timeout=${minutes}m"
