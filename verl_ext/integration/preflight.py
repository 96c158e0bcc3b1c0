"""Checks that a config must pass before Ray starts. Each refusal names the key and the remedy."""

import inspect
from collections.abc import Collection
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.import_utils import import_external_libs
from verl.utils.tracking import Tracking

from verl_ext.errors import UsageError, root_cause, unknown_name
from verl_ext.integration.compose import (
    derive_sizes,
    is_async,
    rollout_ranks,
    sequence_parallel_size,
    training_ranks,
)
from verl_ext.integration.rewards import guard_settings
from verl_ext.integration.selection import ACTOR, check_objective, describe_loss, selected_objective
from verl_ext.user_code import load_function
from verl_ext.window import AGGREGATIONS

ROLLOUT = "actor_rollout_ref.rollout"

_COUNTS = (
    "data.train_batch_size",
    "data.max_prompt_length",
    "data.max_response_length",
    f"{ACTOR}.ppo_mini_batch_size",
    f"{ACTOR}.ppo_epochs",
    f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{ROLLOUT}.n",
    f"{ROLLOUT}.tensor_model_parallel_size",
    "trainer.nnodes",
    "trainer.n_gpus_per_node",
    "trainer.total_epochs",
    "verl_ext.max_skipped_updates",
    "verl_ext.reward.processes",
)
_OPTIONAL_COUNTS = (
    "trainer.total_training_steps",
    "verl_ext.max_lag",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu",
)
_NUMBERS = (f"{ACTOR}.optim.lr", f"{ACTOR}.kl_loss_coef", f"{ROLLOUT}.temperature", f"{ROLLOUT}.top_p")


def preflight(config: DictConfig, named: Collection[str]) -> list[str]:
    """Complete and check the config, and return warnings."""
    _check_values(config)
    derive_sizes(config, named)
    _check_names(config)
    _check_sizes(config)
    _check_combinations(config)
    describe_loss(config)
    objective = selected_objective(config)
    warnings = [] if objective is None else check_objective(objective, config, named)
    _run_verls_checks(config)
    if config.actor_rollout_ref.rollout.n == 1 and config.algorithm.adv_estimator in ("group", "reinforce"):
        raise UsageError(
            f"With {ROLLOUT}.n=1 every group advantage is 0, and nothing is learned. Set it to 2 or more."
        )
    return warnings


def data_parallel_size(config: DictConfig) -> int:
    return training_ranks(config) // _model_parallel(config)[1]


def _check_values(config: DictConfig) -> None:
    for key in (*_COUNTS, *_OPTIONAL_COUNTS):
        value = OmegaConf.select(config, key)
        if (value is not None or key in _COUNTS) and (type(value) is not int or value < 1):
            raise UsageError(f"{key}={value} must be a whole number, 1 or more.")
    for key in _NUMBERS:
        value = OmegaConf.select(config, key)
        if type(value) not in (int, float) or not value >= 0:
            raise UsageError(f"{key}={value} must be a number, 0 or more.")
    reward = config.verl_ext.reward
    if type(reward.timeout_seconds) not in (int, float) or not 0 < reward.timeout_seconds < 1e6:
        raise UsageError(
            f"verl_ext.reward.timeout_seconds={reward.timeout_seconds} must be a number above 0."
        )
    if type(reward.trial_rows) is not int or reward.trial_rows < 0:
        raise UsageError(f"verl_ext.reward.trial_rows={reward.trial_rows} must be a whole number, 0 or more.")
    if type(config.seed) is not int or config.seed < 0:
        raise UsageError(f"seed={config.seed} must be a whole number, 0 or more.")


def _check_names(config: DictConfig) -> None:
    actor = config.actor_rollout_ref.actor
    try:
        # A user's own loss may be registered there.
        import_external_libs(config.actor_rollout_ref.model.external_lib)
    except ImportError as error:
        raise UsageError(f"Cannot import actor_rollout_ref.model.external_lib: {error}.") from error
    loggers = [config.trainer.logger] if isinstance(config.trainer.logger, str) else config.trainer.logger
    names: list[tuple[str, Any, Collection[str]]] = [
        (f"{ACTOR}.policy_loss.loss_mode", actor.policy_loss.loss_mode, POLICY_LOSS_REGISTRY),
        (f"{ACTOR}.loss_agg_mode", actor.loss_agg_mode, AGGREGATIONS),
        ("algorithm.adv_estimator", config.algorithm.adv_estimator, ADV_ESTIMATOR_REGISTRY),
        (f"{ROLLOUT}.name", config.actor_rollout_ref.rollout.name, ("cpu", "vllm", "sglang", "trtllm")),
        ("verl_ext.dtype", config.verl_ext.get("dtype", "auto"), ("auto", "bfloat16", "float32")),
        *(("trainer.logger", logger, Tracking.supported_backend) for logger in loggers),
    ]
    for key, value, known in names:
        if value not in known:
            raise unknown_name(key, str(value), known)
    if (reward := guard_settings(config)) is not None:
        try:
            load_function(reward["function"])
        except UsageError as error:
            raise UsageError(f"Cannot load the reward function. {error}") from error


def _model_parallel(config: DictConfig) -> tuple[str, int]:
    actor = config.actor_rollout_ref.actor
    if actor.strategy != "megatron":
        return f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size", sequence_parallel_size(config)
    sizes = actor.megatron
    product = (
        sizes.tensor_model_parallel_size * sizes.pipeline_model_parallel_size * sizes.context_parallel_size
    )
    return f"TRAIN_TP × TRAIN_PP × context parallel size ({ACTOR}.megatron.*_parallel_size)", product


def _check_sizes(config: DictConfig) -> None:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    ranks = ("the training ranks (trainer.nnodes × trainer.n_gpus_per_node)", training_ranks(config))
    _divides(_model_parallel(config), ranks)
    if actor.strategy == "megatron":
        sizes = actor.megatron
        experts = sizes.expert_model_parallel_size * sizes.pipeline_model_parallel_size
        experts *= sizes.expert_tensor_parallel_size or sizes.tensor_model_parallel_size
        _divides(
            (f"TRAIN_EP × TRAIN_PP × expert tensor parallel size ({ACTOR}.megatron.expert_*)", experts), ranks
        )
    if rollout_ranks(config) < 1:
        raise UsageError(
            "MODE=async needs a device to train on and another to generate on. Raise NGPUS_PER_NODE."
        )
    replica = (
        rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    )
    _divides(
        (f"ROLLOUT_TP ({ROLLOUT}.tensor_model_parallel_size)", replica),
        ("the rollout ranks", rollout_ranks(config)),
    )

    mini_batch = f"{ACTOR}.ppo_mini_batch_size"
    _divides((mini_batch, actor.ppo_mini_batch_size), ("data.train_batch_size", config.data.train_batch_size))
    window = actor.ppo_mini_batch_size * rollout.n
    replicas = data_parallel_size(config)
    _divides(
        ("the data-parallel ranks", replicas), (f"an update's sequences ({mini_batch} × {ROLLOUT}.n)", window)
    )
    if not actor.use_dynamic_bsz and actor.ppo_micro_batch_size_per_gpu:
        share = (f"a rank's sequences in an update ({mini_batch} × {ROLLOUT}.n / ranks)", window // replicas)
        for key in (f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob", "actor_rollout_ref.ref.log_prob"):
            _divides(
                (
                    f"{key}_micro_batch_size_per_gpu",
                    OmegaConf.select(config, f"{key}_micro_batch_size_per_gpu"),
                ),
                share,
            )
    longest = config.data.max_prompt_length + config.data.max_response_length
    spread = (
        actor.megatron.context_parallel_size if actor.strategy == "megatron" else _model_parallel(config)[1]
    )
    if actor.use_dynamic_bsz and actor.ppo_max_token_len_per_gpu * spread < longest:
        raise UsageError(
            f"{ACTOR}.ppo_max_token_len_per_gpu={actor.ppo_max_token_len_per_gpu} cannot hold one sequence. "
            f"Raise it to data.max_prompt_length + data.max_response_length, {longest}."
        )


def _divides(part: tuple[str, int], whole: tuple[str, int]) -> None:
    if type(part[1]) is not int or part[1] < 1 or whole[1] % part[1]:
        raise UsageError(f"{part[0]} = {part[1]} must divide {whole[0]} = {whole[1]}. Change one of them.")


def _check_combinations(config: DictConfig) -> None:
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    on_cpu = config.trainer.device == "cpu"
    megatron, steps = actor.strategy == "megatron", config.trainer.total_training_steps
    if steps is not None and is_async(config):
        # There verl's schedule counts updates.
        steps *= config.trainer.v1.separate_async.parameter_sync_step
    overlong = OmegaConf.select(config, "reward.reward_kwargs.overlong_buffer_cfg") or {}
    variables = config.ray_kwargs.ray_init.runtime_env.env_vars
    not_text = next((name for name, value in variables.items() if not isinstance(value, str)), None)
    refusals = (
        (
            overlong.get("enable") and not 0 < overlong["len"] <= config.data.max_response_length,
            "verl_ext.overlong_buffer must be from 1 to data.max_response_length. DAPO uses a fifth of it.",
        ),
        (
            not_text,
            f"ray_kwargs.ray_init.runtime_env.env_vars.{not_text} must be text. Quote it twice: \"'1'\".",
        ),
        (
            megatron and steps is not None and (actor.optim.lr_warmup_steps or 0) >= steps,
            f"Megatron needs {ACTOR}.optim.lr_warmup_steps below trainer.total_training_steps. Lower it.",
        ),
        (
            megatron and model.lora_rank > 0,
            "Megatron ignores actor_rollout_ref.model.lora_rank. Set actor_rollout_ref.model.lora.rank.",
        ),
        (
            not config.trainer.use_v1,
            "The launchers extend verl's current trainer. Remove trainer.use_v1=false.",
        ),
        (
            actor.checkpoint.async_save,
            f"A background save cannot be known to be whole. Remove {ACTOR}.checkpoint.async_save=true.",
        ),
        (
            on_cpu and need_critic(config),
            "The CPU platform has no critic. Set algorithm.adv_estimator=group, or use DEVICE=gpu.",
        ),
        (
            config.actor_rollout_ref.rollout.name == "cpu" and model.lora_rank > 0 and not model.lora.merge,
            "The CPU engine takes whole weights. Set actor_rollout_ref.model.lora.merge=true.",
        ),
        (
            is_async(config) and config.actor_rollout_ref.rollout.checkpoint_engine.backend == "naive",
            f"MODE=async sends weights between workers. Set {ROLLOUT}.checkpoint_engine.backend=nccl.",
        ),
        (
            config.actor_rollout_ref.rollout.temperature == 0,
            f"At {ROLLOUT}.temperature=0 a prompt's samples are all equal, and nothing is learned. Raise it.",
        ),
    )
    for applies, message in refusals:
        if applies:
            raise UsageError(message)


def _run_verls_checks(config: DictConfig) -> None:
    """verl's validation, and the dataclasses that its workers would otherwise be the first to build."""
    section = "the config"
    try:
        # Unwrapped: our patch completes the config of verl's own scripts, and this one is complete.
        inspect.unwrap(validate_config)(config, need_reference_policy(config), need_critic(config))
        section = ROLLOUT
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        section = "actor_rollout_ref.ref"
        omega_conf_to_dataclass(
            config.actor_rollout_ref.ref.get("megatron") or config.actor_rollout_ref.ref.fsdp_config
        )
    except Exception as error:
        raise UsageError(f"verl refuses {section}: {root_cause(error)}") from error
