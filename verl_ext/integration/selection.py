"""What follows from selecting an objective or estimator: keys to fill in, bounds to state, traps to name."""

from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

from verl_ext.diagnostics import Thresholds
from verl_ext.errors import UsageError
from verl_ext.integration.estimator import ESTIMATOR_NAMES
from verl_ext.integration.loss_config import STOCK_KEYS, OpenPolicyLossConfig
from verl_ext.integration.policy_loss import ACTOR_SETTINGS, PolicyLoss, settings_of, thresholds_of
from verl_ext.objectives import Objective
from verl_ext.overrides import by_key
from verl_ext.user_code import load_module

ACTOR = "actor_rollout_ref.actor"
_THRESHOLD_KEYS = frozenset(field.name for field in fields(Thresholds))
# A setting this many times above or below the paper's is more often a slip than a choice.
_FAR = 4


def complete_stock_run(config: DictConfig) -> None:
    """For verl's own scripts. A run that selects none of our names is left as it is."""
    named = by_key(HydraConfig.get().overrides.task if HydraConfig.initialized() else ())
    if config.actor_rollout_ref.actor.get("policy_loss") is None:
        return
    select_loss(config, named, default_loss="vanilla")
    if (objective := selected_objective(config)) is not None:
        complete_settings(config, named)
        for line in (describe_loss(config), *check_objective(objective, config, named)):
            print(f"verl_ext: {line}")


def select_loss(config: DictConfig, named: Collection[str], default_loss: str) -> None:
    """Load the user's objective, and let the `reinforce` estimator replace a loss that nobody chose."""
    policy_loss = config.actor_rollout_ref.actor.policy_loss
    if policy_loss.get("module"):
        policy_loss.module = _absolute(policy_loss.module)
        load_module(policy_loss.module)
    chosen = f"{ACTOR}.policy_loss.loss_mode" in named or policy_loss.loss_mode != default_loss
    if config.algorithm.adv_estimator == "reinforce" and not chosen:
        policy_loss.loss_mode = "reinforce"
    ours = {"module", *_THRESHOLD_KEYS} & set(policy_loss) or selected_objective(config)
    if ours and set(policy_loss) - STOCK_KEYS and policy_loss.get("_target_", "").startswith("verl."):
        policy_loss._target_ = f"{OpenPolicyLossConfig.__module__}.{OpenPolicyLossConfig.__name__}"


def complete_settings(config: DictConfig, named: Collection[str]) -> None:
    actor = config.actor_rollout_ref.actor
    with open_dict(actor):
        # verl reads `clip_ratio` only where the low or high key is null, and by default neither is.
        for side in ("clip_ratio_low", "clip_ratio_high"):
            if f"{ACTOR}.clip_ratio" in named and f"{ACTOR}.{side}" not in named:
                actor[side] = actor.clip_ratio
        if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
            actor.loss_scale_factor = config.data.max_response_length
        # One micro-batch size serves all three passes, unless the others have their own.
        for section in (config.actor_rollout_ref.rollout, config.actor_rollout_ref.ref):
            if (
                section.log_prob_micro_batch_size_per_gpu is None
                and section.log_prob_micro_batch_size is None
            ):
                section.log_prob_micro_batch_size_per_gpu = actor.ppo_micro_batch_size_per_gpu
        module, colon, function = str(actor.policy_loss.get("weight_hook")).rpartition(":")
        if colon:
            actor.policy_loss.weight_hook = f"{_absolute(module)}:{function}"


def selected_objective(config: DictConfig) -> Objective | None:
    loss = POLICY_LOSS_REGISTRY.get(config.actor_rollout_ref.actor.policy_loss.loss_mode)
    return loss.objective if isinstance(loss, PolicyLoss) else None


def describe_loss(config: DictConfig) -> str:
    """One line: the loss, the bounds in force, and whose implementation it is."""
    actor = config.actor_rollout_ref.actor
    name = actor.policy_loss.loss_mode
    objective = selected_objective(config)
    if objective is None:
        return f"{name} (not one of verl_ext's), clip {actor.clip_ratio_low} / {actor.clip_ratio_high}"
    bounds = describe_settings(objective, settings_of(objective, actor))
    parts = filter(None, (name, bounds, objective.aggregation or actor.loss_agg_mode))
    displaced = f" (verl_ext's; verl's own is verl_{name})" if f"verl_{name}" in POLICY_LOSS_REGISTRY else ""
    return ", ".join(parts) + displaced


def describe_settings(objective: Objective, settings: dict[str, object]) -> str | None:
    if objective.describe is not None:
        try:
            return objective.describe(**settings)
        except ValueError as error:
            raise UsageError(f"{objective.name}: {error}") from error
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def check_objective(objective: Objective, config: DictConfig, named: Collection[str]) -> list[str]:
    """Refuse what cannot work, and return warnings about what is probably not meant."""
    actor = config.actor_rollout_ref.actor
    known = {"module", *STOCK_KEYS, *_THRESHOLD_KEYS, *objective.settings} - set(ACTOR_SETTINGS)
    if actor.policy_loss.get("_target_", "").startswith(("verl.", "verl_ext.")):
        for key in sorted(set(actor.policy_loss) - known):
            own = ", ".join(sorted(known - STOCK_KEYS))
            raise UsageError(f"{objective.name} has no setting {ACTOR}.policy_loss.{key}. It takes: {own}.")
    bypass = (config.algorithm.get("rollout_correction") or {}).get("bypass_mode")
    if bypass and not config.trainer.get("use_v1"):
        raise UsageError(
            f"With algorithm.rollout_correction.bypass_mode, verl's legacy trainer replaces {objective.name} "
            "by a loss of its own. Set trainer.use_v1=true, or turn bypass_mode off."
        )
    thresholds_of(actor)
    settings = settings_of(objective, actor)
    if (
        bypass or settings.get("weight_hook") == "sampler"
    ) and not config.actor_rollout_ref.rollout.calculate_log_probs:
        raise UsageError(
            "This run needs the sampler's log-probabilities. "
            "Set actor_rollout_ref.rollout.calculate_log_probs=true."
        )
    if config.algorithm.get("leave_one_out") and config.algorithm.adv_estimator not in ESTIMATOR_NAMES:
        raise UsageError("algorithm.leave_one_out needs algorithm.adv_estimator=group or reinforce.")
    return [f"warning: {text}" for text in _warnings(objective, settings, actor, named)]


def _warnings(
    objective: Objective, settings: dict, actor: DictConfig, named: Collection[str]
) -> Iterable[str]:
    paper = {name: setting.default for name, setting in objective.settings.items()}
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


def _absolute(module: str) -> str:
    """Workers may run in another directory."""
    return str(Path(module).expanduser().resolve()) if module.endswith(".py") else module
