# shellcheck shell=bash
# Users' copies of a released launcher source this path.

# shellcheck source=examples/env.sh
source "$(dirname "${BASH_SOURCE[0]}")/../examples/env.sh"
