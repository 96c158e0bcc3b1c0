"""What the plugin does to the config of a user's own verl script."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from verl_ext.common.overrides import by_key, first_of, within
from verl_ext.configs.older_keys import UNREAD_SECTIONS
from verl_ext.integration.config.complete import complete_actor, select_loss
from verl_ext.integration.config.facts import selected_objective
from verl_ext.integration.config.objective import check_objective, describe_loss


def complete_and_check(config: DictConfig) -> None:
    """A run that selects none of our names is left as it is."""
    named = by_key(HydraConfig.get().overrides.task if HydraConfig.initialized() else ())
    if config.actor_rollout_ref.actor.get("policy_loss") is None:
        return
    select_loss(config, named, default_loss="vanilla")
    if selected_objective(config) is not None:
        complete_actor(config, named)
        warnings = check_objective(config, named)
        if unread := [key for key in named if within(key, *UNREAD_SECTIONS)]:
            warnings.append(f"no effect from {first_of(unread)}: verl reads the keys under `reward`.")
        for line in (describe_loss(config), *(f"warning: {text}" for text in warnings)):
            print(f"verl_ext: {line}")
