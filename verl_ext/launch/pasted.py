"""A GPU script's overrides, on a machine that has none."""

from collections.abc import Sequence

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import by_key


def for_a_cpu(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides that hold there, and a warning that names the others."""
    aside = [key for key in by_key(overrides) if meaning(key).gpu or key.startswith("ray_init.")]
    kept = [override for override in overrides if by_key([override]).keys().isdisjoint(aside)]
    return kept, [f"these are for GPUs, and are left out on a CPU: {', '.join(aside)}."] * bool(aside)
