"""Complete a config with what this machine has installed."""

from importlib.util import find_spec

from omegaconf import DictConfig

from verl_ext.integration.config import attention
from verl_ext.launch.variables import Launch


def fit_to_machine(config: DictConfig, launch: Launch) -> list[str]:
    """Returns warnings."""
    actor, ref = config.actor_rollout_ref.actor, config.actor_rollout_ref.ref
    if actor.strategy == "megatron":
        # verl's own default is Megatron-Bridge, which needs Python 3.12.
        named = "actor_rollout_ref.actor.megatron.vanilla_mbridge" in launch.named
        if installed("megatron.bridge") and not named:
            actor.megatron.vanilla_mbridge = ref.megatron.vanilla_mbridge = False
        return []
    # The trainer asks the nodes that have GPUs, of which this need not be one.
    if not launch.gpus or not attention.expecting_flash_attn(config) or attention.has_flash_attn():
        return []
    attention.fall_back_to_sdpa(config)
    return [attention.NO_FLASH_ATTN]


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def local_ranks(config: DictConfig) -> int:
    rollout, teachers = config.actor_rollout_ref.rollout, config.distillation
    for_teachers = teachers.nnodes * teachers.n_gpus_per_node if teachers.enabled else 0
    return config.trainer.n_gpus_per_node + rollout.nnodes * rollout.n_gpus_per_node + for_teachers
