"""What a config means, where that takes more than reading a key."""

from pathlib import Path

from omegaconf import DictConfig
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY
from verl.trainer.ppo.utils import need_critic

from verl_ext.algorithms.estimators import Estimator
from verl_ext.algorithms.objectives import Objective
from verl_ext.configs.settings import read_settings
from verl_ext.integration.loss.estimator import our_estimator
from verl_ext.integration.loss.policy import PolicyLoss
from verl_ext.rewards.guard import GuardSettings
from verl_ext.runs.folder import RunFolder

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def selected_objective(config: DictConfig) -> Objective | None:
    loss = POLICY_LOSS_REGISTRY.get(config.actor_rollout_ref.actor.policy_loss.loss_mode)
    return loss.objective if isinstance(loss, PolicyLoss) else None


def selected_estimator(config: DictConfig) -> Estimator | None:
    return our_estimator(ADV_ESTIMATOR_REGISTRY.get(config.algorithm.adv_estimator))


def run_folder(config: DictConfig) -> RunFolder:
    return RunFolder(Path(read_settings(config).run_dir), Path(config.trainer.default_local_dir))


def guard_settings(config: DictConfig) -> GuardSettings | None:
    """None where verl scores by itself."""
    function, limits = config.reward.custom_reward_function, read_settings(config).reward
    if not function.path:
        return None
    path = str(function.path).removeprefix("file://")
    module = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path
    name = f"{module}:{function.name}"
    return GuardSettings(function=name, timeout_seconds=limits.timeout_seconds, processes=limits.processes)


def absent_reward_file(config: DictConfig) -> str | None:
    """It may be on the machine that a plan is for."""
    path = str(config.reward.custom_reward_function.path).removeprefix("file://")
    return path if path.endswith(".py") and not Path(path).expanduser().exists() else None


def has_critic(config: DictConfig) -> bool:
    return need_critic(config)


def logs_every_row(config: DictConfig) -> bool:
    settings = read_settings(config)
    return bool(settings.use_savings) if settings.log_every_row is None else settings.log_every_row


def is_async(config: DictConfig) -> bool:
    return config.trainer.v1.trainer_mode == "verl_ext_async"
