"""Checks that a config must pass before Ray starts. Each refusal names the key and the remedy."""

import inspect
from collections.abc import Collection, Iterator

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.import_utils import import_external_libs
from verl.utils.tracking import Tracking

from verl_ext.algorithms.estimators import ESTIMATORS
from verl_ext.algorithms.window import AGGREGATIONS
from verl_ext.common.user_code import load_function
from verl_ext.errors import UsageError, root_cause, unknown_name
from verl_ext.integration.config.facts import ACTOR, ROLLOUT, guard_settings, is_async
from verl_ext.integration.config.objective import check_objective
from verl_ext.integration.config.sizes import check_sizes

_COUNTS = (
    *(f"data.{key}" for key in ("train_batch_size", "max_prompt_length", "max_response_length")),
    *(f"{ACTOR}.ppo_{key}" for key in ("mini_batch_size", "epochs", "max_token_len_per_gpu")),
    *(f"{ROLLOUT}.{key}" for key in ("n", "tensor_model_parallel_size")),
    *(f"trainer.{key}" for key in ("nnodes", "n_gpus_per_node", "total_epochs")),
)
_OPTIONAL_COUNTS = ("trainer.total_training_steps", f"{ACTOR}.ppo_micro_batch_size_per_gpu")
_NUMBERS = (f"{ACTOR}.optim.lr", f"{ACTOR}.kl_loss_coef", f"{ROLLOUT}.temperature", f"{ROLLOUT}.top_p")


def check_values(config: DictConfig) -> None:
    for key, least in (dict.fromkeys(_COUNTS + _OPTIONAL_COUNTS, 1) | {"seed": 0}).items():
        value = OmegaConf.select(config, key)
        if (value is not None or key not in _OPTIONAL_COUNTS) and (type(value) is not int or value < least):
            raise UsageError(f"{key}={value} must be a whole number, {least} or more.")
    for key in _NUMBERS:
        value = OmegaConf.select(config, key)
        if type(value) not in (int, float) or not value >= 0:
            raise UsageError(f"{key}={value} must be a number, 0 or more.")


def check_config(config: DictConfig, named: Collection[str]) -> list[str]:
    """Returns warnings."""
    _check_names(config)
    check_sizes(config)
    for conflict in _conflicts(config):
        raise UsageError(conflict)
    warnings = check_objective(config, named)
    _run_verls_checks(config)
    return warnings


def _check_names(config: DictConfig) -> None:
    actor = config.actor_rollout_ref.actor
    try:
        # A user's own loss may be registered there.
        import_external_libs(config.actor_rollout_ref.model.external_lib)
    except ImportError as error:
        raise UsageError(f"Cannot import actor_rollout_ref.model.external_lib: {error}.") from error
    loggers = [config.trainer.logger] if isinstance(config.trainer.logger, str) else config.trainer.logger
    names: list[tuple[str, object, Collection[str]]] = [
        (f"{ACTOR}.policy_loss.loss_mode", actor.policy_loss.loss_mode, POLICY_LOSS_REGISTRY),
        (f"{ACTOR}.loss_agg_mode", actor.loss_agg_mode, AGGREGATIONS),
        ("algorithm.adv_estimator", config.algorithm.adv_estimator, ADV_ESTIMATOR_REGISTRY),
        (f"{ROLLOUT}.name", config.actor_rollout_ref.rollout.name, ("cpu", "vllm", "sglang", "trtllm")),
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


def _conflicts(config: DictConfig) -> Iterator[str]:
    actor, model, rollout = (config.actor_rollout_ref[name] for name in ("actor", "model", "rollout"))
    megatron, steps = actor.strategy == "megatron", config.trainer.total_training_steps
    if steps is not None and is_async(config):
        # There verl's schedule counts updates.
        steps *= config.trainer.v1.separate_async.parameter_sync_step
    overlong = OmegaConf.select(config, "reward.reward_kwargs.overlong_buffer_cfg") or {}
    if overlong.get("enable") and not 0 < overlong["len"] <= config.data.max_response_length:
        yield "verl_ext.overlong_buffer must be from 1 to data.max_response_length. DAPO uses a fifth of it."
    for name, value in config.ray_kwargs.ray_init.runtime_env.env_vars.items():
        if not isinstance(value, str):
            yield f"ray_kwargs.ray_init.runtime_env.env_vars.{name} must be text. Quote it twice: \"'1'\"."
    if megatron and steps is not None and (actor.optim.lr_warmup_steps or 0) >= steps:
        yield f"Megatron needs {ACTOR}.optim.lr_warmup_steps below trainer.total_training_steps. Lower it."
    if megatron and model.lora_rank > 0:
        yield "Megatron ignores actor_rollout_ref.model.lora_rank. Set actor_rollout_ref.model.lora.rank."
    if not config.trainer.use_v1:
        yield "The launchers extend verl's current trainer. Remove trainer.use_v1=false."
    if actor.checkpoint.async_save:
        yield f"A background save cannot be known to be whole. Remove {ACTOR}.checkpoint.async_save=true."
    if config.trainer.device == "cpu" and need_critic(config):
        yield "The CPU platform has no critic. Set algorithm.adv_estimator=group, or use DEVICE=gpu."
    if rollout.name == "cpu" and model.lora_rank > 0 and not model.lora.merge:
        yield "The CPU engine takes whole weights. Set actor_rollout_ref.model.lora.merge=true."
    if is_async(config) and rollout.checkpoint_engine.backend == "naive":
        yield f"MODE=async sends weights between workers. Set {ROLLOUT}.checkpoint_engine.backend=nccl."
    if rollout.temperature == 0:
        yield f"At {ROLLOUT}.temperature=0 a prompt's samples are all equal, so nothing is learned. Raise it."
    if rollout.n == 1 and config.algorithm.adv_estimator in ESTIMATORS:
        yield f"With {ROLLOUT}.n=1 every group advantage is 0, and nothing is learned. Set it to 2 or more."


def _run_verls_checks(config: DictConfig) -> None:
    """verl's validation, and the dataclasses that its workers would otherwise be the first to build."""
    section = "the config"
    try:
        # Unwrapped: our patch completes the config of verl's own scripts, and this one is complete.
        inspect.unwrap(validate_config)(config, need_reference_policy(config), need_critic(config))
        section = ROLLOUT
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        section = "actor_rollout_ref.ref"
        ref = config.actor_rollout_ref.ref
        omega_conf_to_dataclass(ref.get("megatron") or ref.fsdp_config)
    except Exception as error:
        raise UsageError(f"verl refuses {section}: {root_cause(error)}") from error
