"""Checks of a config against its model's config.json."""

from typing import Any

from omegaconf import DictConfig

from verl_ext.errors import UsageError
from verl_ext.integration.config.facts import other_models
from verl_ext.launch.model import check_reachable, model_settings, text_settings


def check_model(config: DictConfig, dry_run: bool) -> list[str]:
    """Returns warnings."""
    for key, name in () if dry_run else other_models(config).items():
        check_reachable(key, name)
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    mbridge = actor.strategy == "megatron" and actor.megatron.vanilla_mbridge
    stored = model_settings(config, download=mbridge or not dry_run)
    settings = text_settings(config, stored)
    if "LMHeadModel" in str(settings.get("architectures")) and "auto_map" not in settings:
        raise UsageError(
            f"verl would load MODEL_PATH={model.path} without its head, as it does every "
            f"{settings['architectures'][0]}. Take a model whose architecture ends in ForCausalLM."
        )
    context, response = settings.get("max_position_embeddings"), config.data.max_response_length
    # A scaled RoPE reaches past the length that the model's config gives.
    if isinstance(context, int) and response >= context and not _scales_rope(settings):
        raise UsageError(
            f"data.max_response_length={response} leaves no room for a prompt: MODEL_PATH={model.path} "
            f"takes {context} tokens. Lower it, or take a model with a longer context."
        )
    rollout = config.actor_rollout_ref.rollout
    # The trainer itself shortens the default, which is the longest prompt and response.
    own = rollout.name != "cpu" and rollout.max_model_len not in (None, rollout.prompt_length + response)
    if own and isinstance(context, int) and rollout.max_model_len > context:
        raise UsageError(f"actor_rollout_ref.rollout.max_model_len is above the model's {context}. Lower it.")
    if not mbridge:
        return []
    remedy = "Install megatron-bridge, or use TRAIN_BACKEND=fsdp2."
    if model.lora.rank > 0:
        raise UsageError(f"mbridge cannot train LoRA (actor_rollout_ref.model.lora.rank). {remedy}")
    if _scales_rope(settings):
        raise UsageError(f"MODEL_PATH={model.path} scales its RoPE, which mbridge silently ignores. {remedy}")
    return (
        [] if stored else [f"the config of {model.path} is out of reach. mbridge ignores any RoPE scaling."]
    )


def _scales_rope(settings: dict[str, Any]) -> bool:
    ropes = (settings.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    return any(rope.get("rope_type", rope.get("type", "default")) != "default" for rope in ropes)
