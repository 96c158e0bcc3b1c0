#!/usr/bin/env bash
# Run the synchronous study, or with MODE=async the lag-1 one: at CPU scale without GPUs, else at cluster scale.
#
#   [MODE=async] bash run.sh [--dry-run] [--scale cpu|cluster] [--seeds N] [any verl override]…
set -euo pipefail

here="$(dirname "$(realpath "${BASH_SOURCE[0]}")")"
# shellcheck source=examples/env.sh
source "$here/../../examples/env.sh"
# The cluster scale trains with Megatron beside vLLM, and grades LaTeX.
if has_gpu; then ensure_installed mbridge math; else ensure_installed; fi

exec python -m verl_ext study "$here/cispo_${MODE:-sync}.yaml" "$@"
