"""Checks of a config against this machine: its devices, its packages, its files."""

from importlib.util import find_spec
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_ext.data.tasks import TASK_FILES, TASK_PREFIX
from verl_ext.errors import UsageError, unknown_name
from verl_ext.launch.model import model_settings
from verl_ext.launch.variables import Launch
from verl_ext.overrides import by_key

_PACKAGES = {
    "INFER_BACKEND=vllm": ("vllm", "pip install '.[vllm]'"),
    "INFER_BACKEND=sglang": ("sglang", "pip install sglang==0.5.12, then pip install . transformers==5.9.0"),
    "TRAIN_BACKEND=megatron": ("megatron.core", "pip install '.[megatron]'"),
    "MODE=async": ("cupy", "pip install '.[async]'"),
}


def local_ranks(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return config.trainer.n_gpus_per_node + rollout.nnodes * rollout.n_gpus_per_node


def check_machine(config: DictConfig, launch: Launch, gpus: int, dry_run: bool) -> list[str]:
    """Refuse what this machine lacks. A dry run for GPUs on a machine without any only lists it."""
    for_elsewhere = dry_run and not launch.on_cpu and not gpus
    lacking = [*_missing_packages(config), *_missing_files(config, launch)]
    if not launch.on_cpu and launch.cluster is None and not for_elsewhere and local_ranks(config) > gpus:
        remedy = "Lower NGPUS_PER_NODE" if gpus else "Use DEVICE=cpu, add --dry-run to see the plan"
        lacking.insert(
            0,
            f"The run needs {local_ranks(config)} GPUs, and torch sees {gpus}. {remedy}, or set RAY_ADDRESS.",
        )
    if lacking and not for_elsewhere:
        raise UsageError(lacking[0])
    notes = [f"warning: on this machine, {text}" for text in lacking]
    if gpus and not launch.on_cpu:
        notes += _do_without_flash_attention(config)
    if config.actor_rollout_ref.actor.strategy == "megatron":
        _choose_bridge(config, launch)
    return notes


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _choose_bridge(config: DictConfig, launch: Launch) -> None:
    """Use verl's own default, Megatron-Bridge, where it is installed. Refuse what mbridge would get wrong."""
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    key = "actor_rollout_ref.actor.megatron.vanilla_mbridge"
    if _installed("megatron.bridge") and key not in by_key(launch.overrides):
        actor.megatron.vanilla_mbridge = config.actor_rollout_ref.ref.megatron.vanilla_mbridge = False
    if not actor.megatron.vanilla_mbridge:
        return
    remedy = "Install megatron-bridge, or use TRAIN_BACKEND=fsdp2."
    if model.lora.rank > 0:
        raise UsageError(f"mbridge cannot train LoRA (actor_rollout_ref.model.lora.rank). {remedy}")
    settings = model_settings(str(model.path))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UsageError(f"MODEL_PATH={model.path} scales its RoPE, which mbridge silently ignores. {remedy}")


def _missing_packages(config: DictConfig) -> list[str]:
    rollout = config.actor_rollout_ref.rollout
    needs = [f"INFER_BACKEND={rollout.name}"]
    needs += [f"TRAIN_BACKEND={config.actor_rollout_ref.actor.strategy}"]
    needs += ["MODE=async"] if rollout.checkpoint_engine.backend == "nccl" else []
    return [
        f"{setting} needs {module}, which is not installed. In verl_ext's checkout, run {command}."
        for setting, (module, command) in _PACKAGES.items()
        if setting in needs and not _installed(module)
    ]


def _missing_files(config: DictConfig, launch: Launch) -> list[str]:
    missing = []
    for key in () if launch.train_file else ("data.train_files", "data.val_files"):
        files = OmegaConf.select(config, key)
        for name in map(str, files if OmegaConf.is_list(files) else [files]):
            if name.startswith(TASK_PREFIX):
                if name not in TASK_FILES:
                    raise unknown_name(key, name, TASK_FILES)
            elif "://" not in name and "*" not in name and not Path(name).expanduser().exists():
                missing.append(
                    f"{key}={name} does not exist. Give a file in verl's columns, or any in TRAIN_FILE."
                )
    model = str(config.actor_rollout_ref.model.path)
    if model.startswith(("/", ".", "~")) and not (Path(model).expanduser() / "config.json").is_file():
        missing.append(
            f"MODEL_PATH={model} has no config.json. Give a transformers folder, or a name on huggingface.co."
        )
    return missing


def _do_without_flash_attention(config: DictConfig) -> list[str]:
    """verl assumes flash-attn, which pip cannot install without a compiler and an hour."""
    model = config.actor_rollout_ref.model
    chosen = (
        "attn_implementation" in model.override_config
        or config.actor_rollout_ref.actor.strategy == "megatron"
    )
    if chosen or _installed("flash_attn"):
        return []
    OmegaConf.update(model, "override_config.attn_implementation", "sdpa", force_add=True)
    model.use_remove_padding = config.actor_rollout_ref.actor.use_remove_padding = False
    return [
        "warning: flash-attn is not installed, so the actor uses sdpa on padded batches, which is slower."
    ]
