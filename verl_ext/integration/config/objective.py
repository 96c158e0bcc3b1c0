"""The selected objective in words: the bounds in force, what cannot work, and what is probably not meant."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

from verl_ext.algorithms.objectives import Objective
from verl_ext.common.overrides import ACTOR, ROLLOUT
from verl_ext.errors import UsageError
from verl_ext.integration.config.facts import selected_estimator, selected_objective
from verl_ext.integration.config.parts import bypasses_old_policy
from verl_ext.integration.loss.config import OWN_KEYS, STOCK_KEYS
from verl_ext.integration.loss.policy import ACTOR_SETTINGS, masks_of, settings_of, thresholds_of

# A setting this many times above or below the paper's is more often a slip than a choice.
_FAR = 4


def describe_loss(config: DictConfig) -> str:
    """One line: the loss, the bounds in force, and whose implementation it is."""
    actor = config.actor_rollout_ref.actor
    name = actor.policy_loss.loss_mode
    objective = selected_objective(config)
    if objective is None:
        return f"{name} (not one of verl_ext's), clip {actor.clip_ratio_low} / {actor.clip_ratio_high}"
    bounds = _bounds(objective, settings_of(objective, actor))
    name += f" (as verl_ext's {objective.name})" * (name != objective.name)
    masks = masks_of(actor, objective).in_use()
    parts = filter(None, (name, bounds, objective.aggregation or actor.loss_agg_mode, *masks))
    displaced = f" (verl_ext's; verl's own is verl_{name})" if f"verl_{name}" in POLICY_LOSS_REGISTRY else ""
    return ", ".join(parts) + displaced


def _bounds(objective: Objective, settings: Mapping[str, object]) -> str | None:
    if objective.describe is None:
        return ", ".join(f"{name}={value}" for name, value in settings.items())
    try:
        return objective.describe(**settings)
    except ValueError as error:
        raise UsageError(f"{objective.name}: {error}") from error


def check_objective(config: DictConfig, named: Collection[str]) -> list[str]:
    """Returns warnings."""
    if (objective := selected_objective(config)) is None:
        return []
    actor = config.actor_rollout_ref.actor
    _bounds(objective, settings := settings_of(objective, actor))
    known = {*OWN_KEYS, *STOCK_KEYS, *objective.settings} - set(ACTOR_SETTINGS)
    if actor.policy_loss.get("_target_", "").startswith(("verl.", "verl_ext.")):
        for key in sorted(set(actor.policy_loss) - known):
            own = ", ".join(sorted(known - STOCK_KEYS))
            raise UsageError(f"{objective.name} has no setting {ACTOR}.policy_loss.{key}. It takes: {own}.")
    bypass = bypasses_old_policy(config)
    if bypass and not config.trainer.get("use_v1"):
        raise UsageError(
            f"With algorithm.rollout_correction.bypass_mode, verl's legacy trainer replaces {objective.name} "
            "by a loss of its own. Set trainer.use_v1=true, or turn bypass_mode off."
        )
    thresholds_of(actor)
    needs_sampler = bypass or settings.get("weight_hook") == "sampler"
    if needs_sampler and not config.actor_rollout_ref.rollout.calculate_log_probs:
        raise UsageError(
            f"This run needs the sampler's log-probabilities. Set {ROLLOUT}.calculate_log_probs=true."
        )
    if config.algorithm.get("leave_one_out") and selected_estimator(config) is None:
        raise UsageError("algorithm.leave_one_out needs algorithm.adv_estimator=group or reinforce.")
    return list(_warnings(objective, settings, actor, named))


def _warnings(
    objective: Objective, settings: Mapping[str, Any], actor: DictConfig, named: Collection[str]
) -> Iterator[str]:
    paper: dict[str, Any] = {name: setting.default for name, setting in objective.settings.items()}
    far = [
        name
        for name in settings.keys() & set(ACTOR_SETTINGS)
        if paper[name] is not None and not paper[name] / _FAR <= settings[name] <= paper[name] * _FAR
    ]
    if objective.name == "cispo" and settings["clip_ratio_low"] == 0:
        yield "clip_ratio_low=0 puts CISPO's floor at 1, not at 0. For no floor, set clip_ratio_low=1."
    if far:
        remedy = " ".join(f"{ACTOR}.{name}={paper[name]:g}" for name in sorted(far))
        yield f"these settings are far from the usual ones of {objective.name}, which are {remedy}"
    for name in sorted(set(ACTOR_SETTINGS) - settings.keys()):
        used = name == "clip_ratio" and "clip_ratio_low" in settings
        if f"{ACTOR}.{name}" in named and not used:
            yield f"{objective.name} does not use {ACTOR}.{name}."
    if f"{ACTOR}.loss_agg_mode" in named and objective.aggregation not in (None, actor.loss_agg_mode):
        yield f"{objective.name} is always {objective.aggregation}, whatever loss_agg_mode says."
