"""A run's settings, in a form in which two runs can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import ACTOR, ROLLOUT, flatten
from verl_ext.common.secrets import values_differ, without_secrets

RUN_DIR = "RUN_DIR"
# These keys list where a run left the defaults, and where it keeps the defaults of an earlier release.
CHOSEN, KEPT = "origin.chosen", "origin.kept"
# These keys list what a launcher's command has set, the run that it branched from, and its rollbacks.
GIVEN, PARENT, ROLLBACKS = "origin.given", "origin.parent", "origin.rollbacks"
RATE = f"{ACTOR}.optim.lr"
CENTERING = f"{ACTOR}.policy_loss.score_centering"
# A config stores these keys of verl's main branch under others, and only where they are on.
STORED_AS = {
    "algorithm.rollout_correction.score_centering": CENTERING,
    f"{ACTOR}.policy_loss.rollout_correction.score_centering": CENTERING,
    f"{ROLLOUT}.topk_log_probs": "algorithm.topk_log_probs",
}
# Megatron's schedule also has a first and a last rate, which may not be above the peak.
_RATES = (RATE, f"{ACTOR}.optim.lr_warmup_init", f"{ACTOR}.optim.min_lr")

# A config by dotted key.
Settings = Mapping[str, Any]


class Rollback(TypedDict):
    cause: str
    from_step: int
    to_step: int
    lr_scale: float
    """The share of the configured learning rate with which the run went on."""
    tokens: float
    """The tokens that the abandoned steps generated."""
    seconds: float


def rate_scale(settings: Settings) -> float:
    return settings[ROLLBACKS][-1]["lr_scale"] if settings.get(ROLLBACKS) else 1.0


def current_rates(settings: Settings) -> dict[str, Any]:
    """Return the learning rates that the run trains with. Its config keeps those that the user gave."""
    rates = {key: settings[key] for key in _RATES if isinstance(settings.get(key), int | float)}
    return {key: rate * rate_scale(settings) for key, rate in rates.items()}


def lowered_rates(settings: Settings) -> dict[str, Any]:
    """Return the learning rates that rollbacks have changed."""
    return current_rates(settings) if settings.get(ROLLBACKS) else {}


def parent_step(settings: Settings) -> int:
    """Return the step at which the run branched with `--from`, or else 0."""
    return settings.get(f"{PARENT}.step", 0)


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the config, and write RUN_DIR in place of the run's folder, which may have been moved."""
    flat = flatten(config)
    folder = flat.get("verl_ext.run_dir")
    for key, value in flat.items():
        if folder and isinstance(value, str) and f"{value}/".startswith(f"{folder}/"):
            flat[key] = RUN_DIR + value.removeprefix(folder)
    return flat


def settings_of_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat config without its secrets."""
    return flat_config(without_secrets(config))


def has_chosen(settings: Settings, key: str) -> bool:
    """Return whether the run has a value other than the default. Without a list of those, any may be."""
    return key in settings and key in (settings.get(CHOSEN, [key]) or ())


def is_comparable(key: str, runs: Sequence[Settings]) -> bool:
    """Versions of verl differ in their keys, so a key that some runs lack counts only if another chose it."""
    return (
        key in STORED_AS.values()
        or all(key in run for run in runs)
        or any(has_chosen(run, key) for run in runs)
    )


def differing_keys(runs: Sequence[Settings], training_only: bool = False) -> list[str]:
    """Return the keys in which runs differ, apart from seeds, names and secrets.

    With `training_only`, return only the keys that make runs different arms of a comparison.
    """
    keys = []
    for key in dict.fromkeys(key for run in runs for key in run):
        follows_seed = key.endswith("seed") and all(run.get(key) == seed_of(run) for run in runs)
        if values_differ(*(run.get(key) for run in runs)) and not follows_seed and not meaning(key).name:
            keys.append(key)
    if training_only:
        return [key for key in keys if meaning(key).splits_arms and is_comparable(key, runs)]
    return keys


def truncates(settings: Settings) -> bool:
    return (settings.get(f"{ROLLOUT}.top_p") or 1) < 1 or (settings.get(f"{ROLLOUT}.top_k") or 0) > 0


def seed_of(settings: Settings) -> int | None:
    """Return our seed, or else stock verl's seed for the prompt order."""
    seed = settings.get("seed", settings.get("data.seed"))
    return seed if isinstance(seed, int) else None
