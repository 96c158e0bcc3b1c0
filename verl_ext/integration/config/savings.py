"""Which savings would not be exact under a config, and why."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from omegaconf import DictConfig, OmegaConf

from verl_ext.configs.settings import Savings, read_settings
from verl_ext.integration.config.facts import selected_estimator, selected_objective
from verl_ext.integration.config.sizes import sequence_parallel_size

_OLD, _ZERO, _SHARED = ("old_policy_pass",), ("zero_advantage_rows",), ("shared_prompt",)
_PACKING = (*_SHARED, "response_logits")


def allowed_savings(config: DictConfig, model: Mapping[str, object]) -> tuple[Savings, dict[str, str]]:
    """The savings in force, and why each other that was asked for is off. `model` is its text config."""
    asked = read_settings(config).savings
    reasons: dict[str, str] = {}
    for names, applies, reason in _obstacles(config, model):
        reasons = {name: reason for name in names if applies and asdict(asked)[name]} | reasons
    return replace(asked, **dict.fromkeys(reasons, False)), reasons


def describe_savings(config: DictConfig, model: Mapping[str, object]) -> str:
    savings, reasons = allowed_savings(config, model)
    by_reason: dict[str | None, list[str]] = {None: []}
    for name, kept in asdict(savings).items():
        by_reason.setdefault(None if kept else reasons.get(name, "turned off"), []).append(name)
    on = ", ".join(by_reason.pop(None)) or "none"
    return "; ".join([on, *(f"not {', '.join(names)}: {reason}" for reason, names in by_reason.items())])


def _obstacles(
    config: DictConfig, model: Mapping[str, object]
) -> Iterator[tuple[tuple[str, ...], object, str]]:
    actor, weights = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    algorithm, asked = config.algorithm, read_settings(config).savings
    objective, correction = selected_objective(config), algorithm.rollout_correction or {}
    rows, engine, every = _OLD + _ZERO, _ZERO + _PACKING, _OLD + _ZERO + _PACKING

    dropout = any(("dropout" in key or "pdrop" in key) and value for key, value in model.items())
    yield every, config.distillation.enabled, "distillation has a loss of its own"
    yield every, dropout or weights.lora.dropout, "with dropout, no two passes over a row are alike"

    yield rows, objective is None, "the loss is not one of verl_ext's"
    built_in = objective and objective.formula.__module__.startswith("verl_ext.")
    # They would take metrics out of the log of a run that has them today.
    yield rows, actor.policy_loss.get("module") and not built_in, "the objective is from policy_loss.module"
    yield rows, algorithm.use_kl_in_reward, "the KL penalty in the reward needs every row's old policy"
    yield rows, selected_estimator(config) is None, "the estimator is not group or reinforce"

    corrected = correction.get("rollout_is") or correction.get("rollout_rs")
    replay = OmegaConf.select(actor, f"{actor.strategy}.router_replay.mode")
    yield _OLD, correction.get("bypass_mode"), "bypass mode has no such pass"
    yield _OLD, corrected, "rollout correction needs every row's old policy"
    yield _OLD, replay not in (None, "disabled"), "router replay records its routes in that pass"

    learns_anyway = objective and not objective.zero_without_advantage
    yield _ZERO, learns_anyway, "the objective may learn without an advantage"
    yield _ZERO, actor.entropy_coeff or actor.calculate_entropy, "the entropy term needs every row"
    yield _ZERO, actor.use_kl_loss, "the KL term needs every row"

    yield engine, actor.strategy not in ("fsdp", "fsdp2"), f"it is built for FSDP, not {actor.strategy}"
    yield engine, model.get("output_router_logits"), "the router's loss needs every token"
    yield engine, sequence_parallel_size(config) > 1, "sequence parallelism splits the tokens itself"

    adapted = weights.lora_adapter_path or "lm_head" in str(weights.target_modules)
    yield _SHARED, not asked.response_logits, "in training it builds on response_logits"
    yield _PACKING, weights.use_fused_kernels, "use_fused_kernels replaces the model's forward pass"
    yield _PACKING, actor.calculate_sum_pi_squared, "calculate_sum_pi_squared needs the full logits"
    yield _PACKING, OmegaConf.select(actor, "fsdp_config.pad_to_length"), "pad_to_length asks for padding"
    yield _PACKING, adapted, "an adapter may sit on the head"
