#!/usr/bin/env bash
# The tests that take too long for ci/test.sh. docs/testing.md lists them. Arguments go to pytest.
set -euo pipefail

# shellcheck source=examples/env.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../examples/env.sh"
cd "$REPO"
ensure_installed dev

# The tutorial's model. The tests themselves stay off the network.
python -W ignore - >/dev/null <<'PYTHON'
from verl_ext.integration.config.compose import compose_config
from verl_ext.launch.model import local_model

local_model(compose_config("gmpo", [], "float32"))
PYTHON

OMP_NUM_THREADS=1 exec python -m pytest tests/slow "$@"
