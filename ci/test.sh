#!/usr/bin/env bash
# Set up, then run the linters, the type checker, the unit tests and the end-to-end runs.
set -euo pipefail

# shellcheck source=examples/env.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../examples/env.sh"
cd "$REPO"
# Always this checkout's own environment: another may hold another copy of the package.
use_venv "$REPO/.venv" dev

# The report's page is tested in a browser. Where we may not install one, those tests say so and are skipped.
if ! command -v chromedriver >/dev/null && [[ "$(id -u)" == 0 ]] && command -v apt-get >/dev/null; then
    { apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium chromium-driver; } >/dev/null ||
        echo "warning: Chromium could not be installed." >&2
fi

lint() {
    ruff check .
    ruff format --check .
    lint-imports --no-logo
    shellcheck --external-sources .ci/run {benchmarks,ci,examples}/*.sh examples/*/run.sh recipe/*/*.sh
    mypy
}

# A launch waits for a fifth of its time, so it takes three processes of one thread to keep two cores busy.
export OMP_NUM_THREADS=1
# Or each of a hundred processes compiles the package again.
unset PYTHONDONTWRITEBYTECODE
lint &
bash ci/megatron.sh
wait $!
pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore tests/megatron --durations 10 "$@"
