"""Compose a run's config: verl's, our groups, the overrides, and the values that follow from those."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from verl_ext.common.keys import did_you_mean, has_own_row
from verl_ext.common.overrides import ACTOR, by_key, flatten
from verl_ext.common.secrets import (
    SHORTEST,
    is_secret,
    remember_secret,
    remember_secrets,
    stays_a_reference,
    without_secrets,
)
from verl_ext.configs.catalog import CONFIG_DIR, group_settings
from verl_ext.configs.settings import default_section, read_settings
from verl_ext.errors import UsageError
from verl_ext.integration.config.checks import check_values
from verl_ext.integration.config.complete import (
    choose_thinking,
    complete_actor,
    complete_estimator,
    complete_paths,
    derive_sizes,
    drop_unset_parts,
    select_loss,
    unfuse_other_optimizers,
)

ConfigStore.instance().store("verl_ext_settings", {"verl_ext": default_section()})


def compose_config(algorithm: str, overrides: Sequence[str], cpu_dtype: str) -> DictConfig:
    """The resolved config of `verl-ext train ALGORITHM`. `cpu_dtype` stands in for `verl_ext.dtype=auto`."""
    config = _compose([f"algorithm={algorithm}", f"trainer.experiment_name={algorithm}", *overrides])
    named, recipe = by_key(overrides), group_settings("algorithm", algorithm)
    try:
        with open_dict(config):
            complete_paths(config, named)
            if read_settings(config).dtype == "auto":
                config.verl_ext.dtype = cpu_dtype
            # Dynamic batching would ignore the size that the user just gave.
            if f"{ACTOR}.ppo_micro_batch_size_per_gpu" in named and f"{ACTOR}.use_dynamic_bsz" not in named:
                config.actor_rollout_ref.actor.use_dynamic_bsz = False
            drop_unset_parts(config)
            select_loss(config, named, recipe.get(f"{ACTOR}.policy_loss.loss_mode"))
            complete_actor(config, named)
            unfuse_other_optimizers(config.actor_rollout_ref.actor.optim, named)
            complete_estimator(config, named)
            choose_thinking(config, named)
        references = environment_references(config)
        OmegaConf.resolve(config)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        remedy = " Set that variable, or give the key as an override." if "Environment var" in cause else ""
        raise UsageError(f"Cannot work out {error.full_key}: {cause}{remedy}") from error
    remember_config(config, references)
    for key, reference in references.items():
        OmegaConf.update(config, key, reference, merge=False)
    # Nothing can be derived from a size that is no number.
    check_values(config)
    derive_sizes(config, named)
    return config


def with_values(config: DictConfig, values: Mapping[str, object]) -> DictConfig:
    """A copy that has these values under their dotted keys."""
    with read_write(copy := deepcopy(config) if values else config):
        for key, value in values.items():
            OmegaConf.update(copy, key, value, force_add=True)
    return copy


def plain(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def storable(config: DictConfig) -> dict[str, Any]:
    """What may be stored or shown of a config: references to the environment stay, and secrets go."""
    return without_secrets(_unresolved(config))


def environment_references(config: DictConfig) -> dict[str, Any]:
    flat = flatten(_unresolved(config))
    return {key: value for key, value in flat.items() if stays_a_reference(key, value)}


def remember_config(config: DictConfig, referring_keys: Iterable[str]) -> None:
    """Keep its secrets out of this process's messages."""
    remember_secrets(resolved := plain(config))
    for key in referring_keys:
        value = OmegaConf.select(config, key)
        # A variable such as HOME also stands in the run's paths, which must stay readable.
        in_settings = (
            str(value) in str(other) for name, other in flatten(resolved).items() if has_own_row(name)
        )
        if isinstance(value, str) and len(value) >= SHORTEST and not any(in_settings):
            remember_secret(value)


def _unresolved(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config)  # type: ignore[return-value]


def compose_stock(overrides: Sequence[str]) -> DictConfig:
    """What `python -m verl.trainer.main_ppo` composes."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def _compose(overrides: list[str]) -> DictConfig:
    with initialize_config_dir(str(CONFIG_DIR), version_base=None):
        try:
            return compose("train", overrides)
        except OverrideParseException as error:
            key, _, value = error.override.partition("=")
            shown = key if is_secret(key, value) else error.override
            raise UsageError(
                f"Cannot read the override {shown}. Write KEY=VALUE, and quote a value "
                "that has special characters twice, as in \"KEY='a, b'\"."
            ) from error
        except MissingConfigException as error:
            options = ", ".join(error.options or ())
            raise UsageError(f"There is no {error.missing_cfg_file}. Choose from: {options}.") from error
        except HydraException as error:
            raise UsageError(_explain(error, overrides)) from error


def _explain(error: HydraException, overrides: list[str]) -> str:
    message = " ".join(str(error).splitlines()[:3])
    if not message.startswith("Could not override"):
        return message
    key = message.split("'")[1]
    if ".megatron." in key and "backend=megatron" not in overrides:
        return f"{key} is a key of Megatron's. Set TRAIN_BACKEND=megatron, or remove it."
    return f"The config has no key {key}.{did_you_mean(key)} To add a new key, write +{key}=VALUE."
