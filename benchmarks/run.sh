#!/usr/bin/env bash
# Measure verl_ext beside stock verl and TRL on this machine. `--help` lists the options.
set -euo pipefail

# shellcheck source=examples/env.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../examples/env.sh"
ensure_installed

# Apart from the environment, and on the same torch and transformers.
export BENCHMARK_CACHE="$REPO/.venv-benchmarks"
[[ -d "$BENCHMARK_CACHE/trl" ]] || python -m pip install --quiet --no-deps --target "$BENCHMARK_CACHE/trl" trl==1.20.0

exec python "$REPO/benchmarks/main.py" "$@"
