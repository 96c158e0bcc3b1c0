"""Answer the questions about a config that take more than reading one key."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_critic

from verl_ext.algorithms.estimators import Estimator
from verl_ext.algorithms.objectives import Objective
from verl_ext.common.overrides import ROLLOUT
from verl_ext.common.user_code import load_function
from verl_ext.configs.settings import Recording, read_settings
from verl_ext.integration.loss.selection import estimator_named, objective_of
from verl_ext.rewards.function import RewardFunction
from verl_ext.rewards.guard import GuardSettings, functions_of
from verl_ext.rewards.parts import PARTS_KEY, Part
from verl_ext.runs.folder import RunFolder

# These keys under `algorithm` are settings that only some of our estimators have.
ESTIMATOR_KEYS = ("batch_std", "gdpo_reward_keys", "gdpo_reward_weights", "gdpo_whiten")
OVERLONG_BUFFER = "reward.reward_kwargs.overlong_buffer_cfg"
OVERLONG_REWARD = "overlong_reward"


def selected_objective(config: DictConfig) -> Objective | None:
    return objective_of(config.actor_rollout_ref.actor)


def selected_estimator(config: DictConfig) -> Estimator | None:
    name = config.algorithm.adv_estimator
    return estimator_named(name) if config.trainer.get("use_v1") or name != "gdpo" else None


def known_to_verl(aggregation: str) -> str:
    """Return the aggregation for the logged entropy and the critic's loss, where verl knows no groups."""
    return "token-mean" if aggregation == "prompt-mean" else aggregation


def bypasses_old_policy(config: DictConfig) -> bool:
    return bool((config.algorithm.get("rollout_correction") or {}).get("bypass_mode"))


def filtered_by(config: DictConfig) -> str | None:
    """Return the metric by which `filter_groups` drops groups, or None if it is off."""
    filtering = config.algorithm.get("filter_groups") or {}
    return filtering["metric"] if filtering.get("enable") else None


def run_folder(config: DictConfig) -> RunFolder:
    return RunFolder(Path(read_settings(config).run_dir), Path(config.trainer.default_local_dir))


def guard_settings(config: DictConfig) -> GuardSettings | None:
    """Return the settings for the reward function that the config names, or None if it names none."""
    function = config.reward.custom_reward_function
    if not function.path:
        return None
    path = str(function.path).removeprefix("file://")
    module = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path
    return _guard_for(f"{module}:{function.name}", config)


def guard_arguments(config: DictConfig) -> dict[str, Any] | None:
    """Return what `guarded_reward` takes beside `reward_kwargs`, or None if a reward model scores."""
    settings = guard_settings(config)
    if settings is None and config.reward.reward_model.enable:
        return None
    guard = settings or _guard_for("verl_ext.integration.rollout.grading:verls_grader", config)
    arguments: dict[str, Any] = {"verl_ext_guard": guard}
    if metric := filtered_by(config):
        arguments["verl_ext_filtered_by"] = metric
    sandbox = config.reward.get("sandbox_fusion") or {}
    if settings is None and sandbox.get("url"):
        arguments["sandbox_fusion_url"] = sandbox["url"]
        arguments["memory_limit_mb"] = sandbox["memory_limit_mb"]
        # The calls that wait in threads have one more process.
        arguments["sandbox_calls"] = math.ceil(sandbox["max_concurrent"] / (guard["processes"] + 1))
    return arguments


def _guard_for(function: str, config: DictConfig) -> GuardSettings:
    limits = read_settings(config).reward
    return GuardSettings(
        function=function,
        timeout_seconds=limits.timeout_seconds,
        processes=limits.processes,
        calls_at_once=limits.calls_at_once,
        retries=limits.retries,
    )


def has_verls_reward_manager(config: DictConfig) -> bool:
    """Return whether the manager is known to await the guard. A user's own may call a reward in any way."""
    manager = config.reward.reward_manager
    return manager.source == "register" and manager.name in (
        "naive",
        "dapo",
        "gdpo",
        "rate_limited",
        "remote",
    )


def reward_kwargs(config: DictConfig) -> dict[str, Any]:
    function: Any = OmegaConf.to_container(config.reward.custom_reward_function, resolve=True)
    return function.get("reward_kwargs") or {}


def reward_parts(config: DictConfig) -> list[Part]:
    """Return the functions of a weighted reward, or an empty list for any other reward."""
    return list(OmegaConf.select(config, f"reward.custom_reward_function.reward_kwargs.{PARTS_KEY}") or ())


def reward_functions(config: DictConfig) -> dict[str, RewardFunction]:
    """Load the functions that the config names, unless their file is missing on this machine."""
    settings = guard_settings(config)
    names = (
        functions_of(settings, reward_parts(config)) if settings and not absent_reward_file(config) else []
    )
    return {name: RewardFunction(load_function(name), name) for name in names}


def length_penalty(config: DictConfig) -> Mapping[str, Any]:
    """Return the settings of DAPO's length penalty, which are empty if it is off."""
    settings = OmegaConf.select(config, OVERLONG_BUFFER) or {}
    return settings if settings.get("enable") else {}


def needed_components(config: DictConfig) -> list[str]:
    """Return the keys that the estimator needs in the reward function's result."""
    keys = config.algorithm.gdpo_reward_keys if config.algorithm.adv_estimator == "gdpo" else []
    return [key for key in keys if not (key == OVERLONG_REWARD and length_penalty(config).get("log"))]


def absent_reward_file(config: DictConfig) -> str | None:
    """Return the reward's file if it is missing here. It may exist on the machine that a plan is for."""
    path = str(config.reward.custom_reward_function.path).removeprefix("file://")
    return path if path.endswith(".py") and not Path(path).expanduser().exists() else None


def tool_files(config: DictConfig) -> dict[str, str]:
    """Return the paths of the tool files, by their config keys."""
    turns = config.actor_rollout_ref.rollout.multi_turn
    keys = ("function_tool_path", "tool_config_path")
    return {f"{ROLLOUT}.multi_turn.{key}": str(turns[key]) for key in keys if turns.get(key)}


def has_critic(config: DictConfig) -> bool:
    return need_critic(config)


def trained_model_keys(config: DictConfig) -> list[str]:
    return ["actor_rollout_ref.model", "critic.model"] if has_critic(config) else ["actor_rollout_ref.model"]


def has_own_agent_loop(config: DictConfig) -> bool:
    """Return whether the agent loop is the user's. It may score trajectories without a reward function."""
    agent = config.actor_rollout_ref.rollout.agent
    built_in = ("seeded_single_turn", "single_turn_agent", "tool_agent")
    return bool(agent.agent_loop_config_path) or agent.default_agent_loop not in built_in


def other_models(config: DictConfig) -> dict[str, str]:
    """Return the paths of the run's critic, reward model and teachers, by their config keys."""
    models = {"critic.model.path": config.critic.model.path} if has_critic(config) else {}
    if config.reward.reward_model.enable:
        models["reward.reward_model.model_path"] = config.reward.reward_model.model_path
    teachers = config.distillation.teacher_models if config.distillation.enabled else {}
    for name, teacher in teachers.items():
        models[f"distillation.teacher_models.{name}.model_path"] = teacher.model_path
    return {key: str(path) for key, path in models.items() if path}


def is_async(config: DictConfig) -> bool:
    return config.trainer.v1.trainer_mode == "verl_ext_async"


def recording_settings(config: DictConfig) -> Recording:
    recording = read_settings(config).rollouts
    # Dynamic context parallelism moves sequences to ranks that report no token trace.
    moves_sequences = OmegaConf.select(config.actor_rollout_ref.actor, "megatron.dynamic_context_parallel")
    return replace(recording, every=0) if moves_sequences else recording
