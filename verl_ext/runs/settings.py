"""A run's settings, in a form in which two runs can be compared."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from verl_ext.common.overrides import flatten
from verl_ext.released import current_path

RUN_DIR = "RUN_DIR"
# A run's config groups, and the keys in which it left their defaults. The first release recorded neither.
GROUPS, CHOSEN = "origin.groups", "origin.chosen"
# How long, where and in what portions a run trains, and what it logs. Any other change makes another run.
FREE_TO_CHANGE = re.compile(
    r"""
    ^(format_version|versions|origin|ray_kwargs|transfer_queue|global_profiler|verl_ext)\b
    | ^(custom_reward_function|reward_model|sandbox_fusion)\b  # which verl never reads
    | ^trainer\.(total_|logger|log_val|project_name|experiment_name|save_freq|test_freq|val_|resume_)
    | ^trainer\.\w+_(dir|to_keep)$
    | ^actor_rollout_ref\.rollout\.(val_kwargs|trace|gpu_memory_utilization|max_num_|enforce_|enable_prefix)
    | \.profiler\. | trace\.(project|experiment)_name$
    | (micro_batch_size\w*|use_dynamic_bsz|max_token_len_per_gpu|num_workers|offload|checkpointing|dtype)$
    | \.(max_model_len|check_for_nan_in_grad|reshard_after_forward)$
    """,
    re.VERBOSE,
)
# The first weights, the prompts and their order, the first rollout, and what is validated and how.
DECIDES_THE_START = re.compile(
    r"""
    ^data\.(?!dataloader_num_workers|filter_overlong_prompts_workers|cache_dir)
    | ^actor_rollout_ref\.model\.(path|tokenizer_path|custom_chat_template|lora_adapter_path|hf_config_path)$
    | ^actor_rollout_ref\.model\.override_config\.(?!attn_implementation)
    | ^actor_rollout_ref\.rollout\.(name|n|seed|temperature|top_p|top_k|dtype|ignore_eos|do_sample)$
    | ^actor_rollout_ref\.rollout\.(val_kwargs\.|multi_turn\.|(prompt|response)_length|quantization)
    | ^actor_rollout_ref\.rollout\.agent\.default_agent_loop$
    | ^reward\.custom_reward_function\.
    | ^trainer\.resume_from_path$
    """,
    re.VERBOSE,
)
_NAMES = re.compile(r"experiment_name$|^origin\.|^verl_ext\.study\.|^trainer\.default_local_dir$")


def without_location(config: Mapping[str, Any]) -> dict[str, Any]:
    """With RUN_DIR in place of the run's folder, which may have been moved."""
    folder = (config.get("verl_ext") or {}).get("run_dir")

    def moved(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: moved(item) for key, item in value.items()}
        inside = folder and isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
        return RUN_DIR + value.removeprefix(folder) if inside else value

    return moved(config)


def settings_of_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with modules under today's names."""
    flat = flatten(without_location(config))
    return {key: current_path(value) if isinstance(value, str) else value for key, value in flat.items()}


def added_by_a_release(key: str, runs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether some runs are from before the key, and the others have its default."""
    having = [settings for settings in runs if key in settings]
    return len(having) < len(runs) and all(key not in settings.get(CHOSEN, [key]) for settings in having)


def differing_keys(runs: Sequence[Mapping[str, Any]], training_only: bool = False) -> list[str]:
    """Where runs' settings differ, seeds and names aside. `training_only`: length, logging, release too."""
    return [
        key
        for key in dict.fromkeys(key for settings in runs for key in settings)
        if any(settings.get(key) != runs[0].get(key) for settings in runs)
        and not (key.endswith("seed") and all(settings.get(key) == seed_of(settings) for settings in runs))
        and not _NAMES.search(key)
        and not (training_only and (FREE_TO_CHANGE.search(key) or added_by_a_release(key, runs)))
    ]


def seed_of(settings: Mapping[str, Any]) -> int | None:
    """Ours, or stock verl's for the prompt order."""
    seed = settings.get("seed", settings.get("data.seed"))
    return seed if isinstance(seed, int) else None
