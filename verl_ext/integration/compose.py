"""Compose a run's config: verl's, our groups, the overrides, and the values that follow from those."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from verl_ext.catalog import CONFIG_DIR
from verl_ext.errors import UsageError
from verl_ext.integration.selection import ACTOR, complete_settings, select_loss
from verl_ext.overrides import by_key, flatten


def compose_config(algorithm: str, overrides: Sequence[str], cpu_dtype: str) -> DictConfig:
    """The resolved config of `verl-ext train ALGORITHM`. `cpu_dtype` stands in for `verl_ext.dtype=auto`."""
    config = _compose([f"algorithm={algorithm}", f"trainer.experiment_name={algorithm}", *overrides])
    named = by_key(overrides)
    recipe = OmegaConf.load(CONFIG_DIR / "algorithm" / f"{algorithm}.yaml")
    try:
        with open_dict(config):
            config.verl_ext.run_dir = str(Path(str(config.verl_ext.run_dir)).expanduser().resolve())
            config.trainer.default_local_dir = str(
                Path(config.trainer.default_local_dir).expanduser().resolve()
            )
            if config.verl_ext.get("dtype") == "auto":
                config.verl_ext.dtype = cpu_dtype
            # Dynamic batching would ignore the size that the user just gave.
            if f"{ACTOR}.ppo_micro_batch_size_per_gpu" in named and f"{ACTOR}.use_dynamic_bsz" not in named:
                config.actor_rollout_ref.actor.use_dynamic_bsz = False
            select_loss(
                config, named, OmegaConf.select(recipe, "actor_rollout_ref.actor.policy_loss.loss_mode")
            )
            complete_settings(config, named)
        OmegaConf.resolve(config)
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot work out {error.full_key}: {str(error).splitlines()[0]}") from error
    return config


def derive_sizes(config: DictConfig, named: Collection[str]) -> None:
    """Fill in the sizes that follow from others, unless the user named them."""
    rollout = config.actor_rollout_ref.rollout
    derived: dict[str, Any] = {}
    if is_async(config):
        lag = config.verl_ext.max_lag
        derived = {
            "trainer.v1.separate_async.num_warmup_batches": lag,
            "trainer.v1.sampler.max_off_policy_threshold": lag + 1,
            "trainer.v1.separate_async.parameter_sync_step": config.data.train_batch_size
            // config.actor_rollout_ref.actor.ppo_mini_batch_size,
        }
        if config.trainer.device == "cpu":
            # verl can swap the old policy in only while the weights are sharded.
            derived[f"{ACTOR}.fsdp_config.reshard_after_forward"] = True
        if rollout.name == "cpu":
            derived["actor_rollout_ref.rollout.checkpoint_engine.backend"] = "object_store"
            derived["actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module"] = (
                "verl_ext.cpu.transport"
            )
    for key in derived.keys() - set(named):
        OmegaConf.update(config, key, derived[key])
    if rollout.name == "cpu":
        # One server for all ranks: a second copy of the model would only compete for the same cores.
        rollout.tensor_model_parallel_size = rollout_ranks(config)


def is_async(config: DictConfig) -> bool:
    return config.trainer.v1.trainer_mode == "verl_ext_async"


def training_ranks(config: DictConfig) -> int:
    return config.trainer.nnodes * config.trainer.n_gpus_per_node


def sequence_parallel_size(config: DictConfig) -> int:
    """FSDP's, which verl takes from either of two keys, on the actor or the reference policy."""
    keys = (
        f"{role}.{place}ulysses_sequence_parallel_size"
        for role in ("actor", "ref")
        for place in ("", "fsdp_config.")
    )
    return max(OmegaConf.select(config.actor_rollout_ref, key, default=1) for key in keys)


def rollout_ranks(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return rollout.nnodes * rollout.n_gpus_per_node if is_async(config) else training_ranks(config)


def plain(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def compose_stock(overrides: Sequence[str]) -> DictConfig:
    """What `python -m verl.trainer.main_ppo` composes."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def _compose(overrides: list[str]) -> DictConfig:
    with initialize_config_dir(str(CONFIG_DIR), version_base=None):
        try:
            return compose("train", overrides)
        except OverrideParseException as error:
            raise UsageError(
                f"Cannot read the override {error.override}. Write KEY=VALUE, and quote a value "
                "that has special characters twice, as in \"KEY='a, b'\"."
            ) from error
        except MissingConfigException as error:
            raise UsageError(
                f"There is no {error.missing_cfg_file}. Choose from: {', '.join(error.options or ())}."
            ) from error
        except HydraException as error:
            raise UsageError(_explain(error, overrides)) from error


def _explain(error: HydraException, overrides: list[str]) -> str:
    message = " ".join(str(error).splitlines()[:3])
    if not message.startswith("Could not override"):
        return message
    key = message.split("'")[1]
    groups = [
        override for override in overrides if override.startswith(("hardware=", "backend=", "mode=", "task="))
    ]
    known = flatten(OmegaConf.to_container(compose("train", groups)))  # type: ignore[arg-type]
    same_ending = sorted(
        (name for name in known if name.endswith(f".{key}")), key=lambda name: "actor" not in name
    )
    nearest = same_ending or get_close_matches(key, known, n=1, cutoff=0.8)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"The config has no key {key}.{hint} To add a new key, write +{key}=VALUE."
