"""Complete a config with what this machine has installed."""

from importlib.util import find_spec

from omegaconf import DictConfig, OmegaConf

from verl_ext.launch.variables import Launch


def fit_to_machine(config: DictConfig, launch: Launch) -> list[str]:
    """Returns warnings."""
    actor, model, ref = (config.actor_rollout_ref[name] for name in ("actor", "model", "ref"))
    if actor.strategy == "megatron":
        # verl's own default is Megatron-Bridge, which needs Python 3.12.
        named = "actor_rollout_ref.actor.megatron.vanilla_mbridge" in launch.named
        if installed("megatron.bridge") and not named:
            actor.megatron.vanilla_mbridge = ref.megatron.vanilla_mbridge = False
        return []
    chosen = "attn_implementation" in model.override_config
    if launch.on_cpu or not launch.gpus or chosen or installed("flash_attn"):
        return []
    # verl assumes flash-attn, which pip cannot install without a compiler and an hour.
    OmegaConf.update(model, "override_config.attn_implementation", "sdpa", force_add=True)
    model.use_remove_padding = actor.use_remove_padding = False
    return ["flash-attn is not installed, so the actor uses sdpa on padded batches, which is slower."]


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def local_ranks(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return config.trainer.n_gpus_per_node + rollout.nnodes * rollout.n_gpus_per_node
