#!/usr/bin/env bash
# Train with every other launcher, and on a Ray cluster of two nodes on this machine. Arguments go to pytest.
set -euo pipefail

# shellcheck source=examples/env.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../examples/env.sh"
cd "$REPO"
ensure_installed dev

OMP_NUM_THREADS=1 exec python -m pytest tests/slow "$@"
