"""verl assumes flash-attn, which pip cannot install without a compiler and an hour."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.trainer.ppo.utils import need_critic

NO_FLASH_ATTN = "flash-attn is not installed, so the model uses sdpa on padded batches, which is slower."


def has_flash_attn() -> bool:
    """By its distribution, as transformers asks: flash-attn-4 is imported under the same name."""
    with suppress(PackageNotFoundError):
        return bool(version("flash-attn"))
    return False


def workers_have_flash_attn() -> bool:
    nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    ask = ray.remote(num_cpus=0)(has_flash_attn)
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    return all(ray.get([ask.options(scheduling_strategy=place).remote() for place in places]))


def expecting_flash_attn(config: DictConfig) -> list[DictConfig]:
    """The sections of the FSDP models for which nobody has chosen an attention."""
    if config.actor_rollout_ref.actor.strategy == "megatron":
        return []
    models = [config.actor_rollout_ref.model, *[config.critic.model] * need_critic(config)]
    return [model for model in models if "attn_implementation" not in model.override_config]


def fall_back_to_sdpa(config: DictConfig) -> None:
    for model in expecting_flash_attn(config):
        OmegaConf.update(model, "override_config.attn_implementation", "sdpa", force_add=True)
        model.use_remove_padding = False
    config.actor_rollout_ref.actor.use_remove_padding = config.actor_rollout_ref.model.use_remove_padding
