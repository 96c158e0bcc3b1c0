"""What a config will do, in words."""

from omegaconf import DictConfig, OmegaConf

from verl_ext.algorithms.settings import resolve
from verl_ext.common.overrides import THINKING
from verl_ext.common.wording import count
from verl_ext.configs.settings import read_settings
from verl_ext.integration.config.facts import (
    has_critic,
    has_own_agent_loop,
    is_async,
    reward_parts,
    selected_estimator,
)
from verl_ext.integration.config.objective import describe_loss
from verl_ext.integration.config.sizes import (
    data_parallel_size,
    rollout_ranks,
    training_ranks,
    updates_per_rollout,
)

_WORDED = ("leave_one_out", "batch_std", "norm_adv_by_std_in_grpo")


def describe_config(config: DictConfig, with_seed: bool = True) -> dict[str, str]:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    reward, settings = config.reward.custom_reward_function, read_settings(config)
    prompts, updates = config.data.train_batch_size, updates_per_rollout(config)
    steps, epochs = config.trainer.total_training_steps, config.trainer.total_epochs
    length = count(steps, "step") if steps else count(epochs, "epoch")
    length += f" or {count(epochs, 'epoch')}, whichever ends first" * (epochs < (steps or 0))
    advantage = [config.algorithm.adv_estimator]
    advantage += ["leave-one-out"] if config.algorithm.leave_one_out else []
    if config.algorithm.get("batch_std"):
        advantage.append("divided by the rollout's σ")
    elif not config.algorithm.norm_adv_by_std_in_grpo:
        advantage.append("not divided by σ")
    if estimator := selected_estimator(config):
        own = resolve(estimator.settings, config.algorithm.get).items()
        advantage += [f"{key}={value}" for key, value in own if key not in _WORDED and value is not None]
    advantage += [f"critic {config.critic.model.path}"] if has_critic(config) else []
    if actor.use_kl_loss:
        advantage.append(
            f"KL term {actor.kl_loss_coef:g}{' (k3_ratio)' * (actor.kl_loss_type == 'k3_ratio')}"
        )
    ranks = count(training_ranks(config), f"{actor.strategy} rank")
    if data_parallel_size(config) != training_ranks(config):
        ranks += f" ({data_parallel_size(config)} data-parallel)"
    sharing = "on the same ranks"
    if is_async(config):
        sharing = f"on {count(rollout_ranks(config), 'more rank')}, lag at most {settings.max_lag}"
    device = f"CPU, {settings.dtype}" if config.trainer.device == "cpu" else "GPU"
    model = config.reward.reward_model
    by_verl = f"the reward model {model.model_path}" if model.enable else "verl's own"
    first = f"{reward.path}:{reward.name}".removeprefix("pkg://") if reward.path else by_verl
    weighted = [
        f"{part['weight']:g} × {part['name'] if part['function'] else first}" for part in reward_parts(config)
    ]
    chosen = OmegaConf.select(config, THINKING)
    thinking = (
        "as the chat template decides" if chosen is None else f"{'on' if chosen else 'off'} (enable_thinking)"
    )
    by_the_loop = "the agent loop's own if it sets one, and else " if has_own_agent_loop(config) else ""
    return {
        "model": config.actor_rollout_ref.model.path,
        "data": f"{config.data.train_files}, validated on {config.data.val_files}",
        "reward": by_the_loop + (" + ".join(weighted) or first),
        "objective": describe_loss(config),
        "advantage": ", ".join(advantage),
        "rollout": f"{prompts} prompts × {rollout.n} samples = {prompts * rollout.n} sequences, "
        f"{count(updates, 'update')} per rollout",
        "response": f"at most {count(config.data.max_response_length, 'token')}, thinking {thinking}",
        "length": f"{length}, learning rate {actor.optim.lr:g}{f', seed {config.seed}' * with_seed}",
        "ranks": f"{device}: {ranks}, {rollout.name} rollout {sharing}",
        "folder": settings.run_dir,
    }
