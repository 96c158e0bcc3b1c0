"""A run's settings, in a form in which two runs can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import flatten
from verl_ext.common.secrets import values_differ, without_secrets
from verl_ext.released import current_path

RUN_DIR = "RUN_DIR"
# A run's config groups, and the keys in which it left their defaults. The first release recorded neither.
GROUPS, CHOSEN = "origin.groups", "origin.chosen"


def without_location(config: Mapping[str, Any]) -> dict[str, Any]:
    """With RUN_DIR in place of the run's folder, which may have been moved."""
    folder = (config.get("verl_ext") or {}).get("run_dir")

    def moved(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: moved(item) for key, item in value.items()}
        inside = folder and isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
        return RUN_DIR + value.removeprefix(folder) if inside else value

    return moved(config)


def settings_of_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, without secrets."""
    return flat_config(without_secrets(config))


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with modules under today's names."""
    flat = flatten(without_location(config))
    return {key: current_path(value) if isinstance(value, str) else value for key, value in flat.items()}


def added_by_a_release(key: str, runs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether some runs are from before the key, and the others have its default."""
    having = [settings for settings in runs if key in settings]
    return len(having) < len(runs) and all(key not in settings.get(CHOSEN, [key]) for settings in having)


def differing_keys(runs: Sequence[Mapping[str, Any]], training_only: bool = False) -> list[str]:
    """Where runs differ, apart from seeds, names and secrets. `training_only` keeps what splits arms."""
    return [
        key
        for key in dict.fromkeys(key for settings in runs for key in settings)
        if values_differ(*(settings.get(key) for settings in runs))
        and not (key.endswith("seed") and all(settings.get(key) == seed_of(settings) for settings in runs))
        and not meaning(key).name
        and not (training_only and (not meaning(key).splits_arms or added_by_a_release(key, runs)))
    ]


def seed_of(settings: Mapping[str, Any]) -> int | None:
    """Ours, or stock verl's for the prompt order."""
    seed = settings.get("seed", settings.get("data.seed"))
    return seed if isinstance(seed, int) else None
