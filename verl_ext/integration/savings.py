"""Which savings a config allows, and which rows they spare."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.integration.compose import sequence_parallel_size
from verl_ext.integration.estimator import ESTIMATOR_NAMES
from verl_ext.integration.policy_loss import settings_of
from verl_ext.integration.selection import selected_objective

# Text models whose attention is plain and whose logits are one linear layer. Each has a test.
PACKABLE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Savings:
    """The switches under `verl_ext.savings`."""

    old_policy_pass: bool = False
    zero_advantage_rows: bool = False
    shared_prompt: bool = False
    response_logits: bool = False


class OldPolicy(str, Enum):
    """What a row's `old_log_probs` hold."""

    COMPUTED = "computed"
    CURRENT = "current"
    """A placeholder: the policy has not moved yet, so the current log-probabilities are the old ones."""
    UNUSED = "unused"
    """A placeholder: the objective does not look at them."""


def allowed_savings(config: DictConfig, model: Any) -> tuple[Savings, dict[str, str]]:
    """The savings in force, and why each other that was asked for is off. `model` is the HF config."""
    asked = config.verl_ext.get("savings") or {}
    reasons: dict[str, str] = {}
    for name, applies, reason in _obstacles(config, model):
        if applies and asked.get(name):
            reasons.setdefault(name, reason)
    return Savings(*(bool(asked.get(f.name)) and f.name not in reasons for f in fields(Savings))), reasons


def reads_old_policy(config: DictConfig) -> bool:
    objective = selected_objective(config)
    return objective is None or objective.needs_old_policy(
        settings_of(objective, config.actor_rollout_ref.actor)
    )


def old_policy_sources(
    config: DictConfig, savings: Savings, rows: int, window: int, first: bool
) -> list[OldPolicy]:
    """For rows in window order. `first` says that their first window is the first update of the rollout."""
    if not savings.old_policy_pass:
        return [OldPolicy.COMPUTED] * rows
    actor, used = config.actor_rollout_ref.actor, reads_old_policy(config)
    # With more epochs, or shuffled, the first window's rows also meet a policy that has moved.
    unmoved = window if first and actor.ppo_epochs == 1 and (rows == window or not actor.shuffle) else 0
    return [OldPolicy.CURRENT] * unmoved + [OldPolicy.COMPUTED if used else OldPolicy.UNUSED] * (
        rows - unmoved
    )


def rows_to_score(savings: Savings, sources: Sequence[OldPolicy], trained: Sequence[bool]) -> list[int]:
    """The rows that the old-policy pass must cover."""
    rows = range(len(sources))
    return [
        row
        for row in rows
        if sources[row] is OldPolicy.COMPUTED and (trained[row] or not savings.old_policy_pass)
    ]


def _obstacles(config: DictConfig, model: Any) -> Iterator[tuple[str, Any, str]]:
    actor, algorithm = config.actor_rollout_ref.actor, config.algorithm
    correction, objective = algorithm.rollout_correction or {}, selected_objective(config)
    settings = config.actor_rollout_ref.model
    fsdp = actor.strategy in ("fsdp", "fsdp2")
    replay = OmegaConf.select(actor, f"{actor.strategy}.router_replay.mode")
    corrected = correction.get("rollout_is") or correction.get("rollout_rs")
    dropout = any(("dropout" in key or "pdrop" in key) and value for key, value in model.to_dict().items())

    for name in (field.name for field in fields(Savings)):
        yield name, config.distillation.enabled, "distillation has a loss of its own"
        yield name, dropout or settings.lora.dropout, "with dropout, no two passes over a row are alike"
    for name in ("old_policy_pass", "zero_advantage_rows"):
        yield name, objective is None, "the loss is not one of verl_ext's"
        yield name, algorithm.use_kl_in_reward, "the KL penalty in the reward needs every row's old policy"
        yield name, algorithm.adv_estimator not in ESTIMATOR_NAMES, "the estimator is not group or reinforce"

    name = "old_policy_pass"
    yield name, correction.get("bypass_mode"), "bypass mode has no such pass"
    yield name, corrected, "rollout correction needs every row's old policy"
    yield name, replay not in (None, "disabled"), "router replay records its routes in that pass"

    name = "zero_advantage_rows"
    yield (
        name,
        objective and not objective.zero_without_advantage,
        "the objective may learn without an advantage",
    )
    yield name, actor.entropy_coeff or actor.calculate_entropy, "the entropy term needs every row"
    yield name, actor.use_kl_loss, "the KL term needs every row"

    for name in ("zero_advantage_rows", "shared_prompt", "response_logits"):
        yield name, not fsdp, f"it is built for FSDP, not {actor.strategy}"
        yield name, getattr(model, "output_router_logits", False), "the router's loss needs every token"
        yield (
            name,
            sequence_parallel_size(config) > 1,
            "sequence parallelism splits the tokens itself",
        )
    yield (
        "shared_prompt",
        not config.verl_ext.savings.response_logits,
        "in training it builds on response_logits",
    )
    windowed = getattr(model, "sliding_window", None) and getattr(model, "use_sliding_window", True)
    for name in ("shared_prompt", "response_logits"):
        yield (
            name,
            model.model_type not in PACKABLE_MODELS,
            f"it has not been checked on {model.model_type} models",
        )
        yield name, windowed, "the model attends in a sliding window"
        yield name, settings.use_fused_kernels, "use_fused_kernels replaces the model's forward pass"
        yield name, actor.calculate_sum_pi_squared, "calculate_sum_pi_squared needs the full logits"
        yield name, OmegaConf.select(actor, "fsdp_config.pad_to_length"), "pad_to_length asks for padding"
        yield (
            name,
            settings.lora_adapter_path or "lm_head" in str(settings.target_modules),
            "an adapter may sit on the head",
        )
