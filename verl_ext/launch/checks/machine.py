"""Checks of a config against this machine: its devices, its packages, its files."""

from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_ext.data.tasks import TASK_FILES, TASK_PREFIX
from verl_ext.errors import UsageError, unknown_name
from verl_ext.launch.machine import installed, local_ranks
from verl_ext.launch.model import model_settings
from verl_ext.launch.variables import Launch

_PACKAGES = {
    "INFER_BACKEND=vllm": ("vllm", "pip install '.[vllm]'"),
    "INFER_BACKEND=sglang": ("sglang", "pip install sglang==0.5.12, then pip install . transformers==5.9.0"),
    "TRAIN_BACKEND=megatron": ("megatron.core", "pip install '.[megatron]'"),
    "MODE=async": ("cupy", "pip install '.[async]'"),
}


def check_machine(config: DictConfig, launch: Launch, dry_run: bool) -> list[str]:
    """Refuse what this machine lacks. A dry run for GPUs on a machine without any only warns of it."""
    gpus, ranks = launch.gpus, local_ranks(config)
    for_elsewhere = dry_run and not launch.on_cpu and not gpus
    if not launch.on_cpu and launch.cluster is None and not for_elsewhere and ranks > gpus:
        remedy = "Lower NGPUS_PER_NODE" if gpus else "Use DEVICE=cpu, add --dry-run to see the plan"
        raise UsageError(f"The run needs {ranks} GPUs, and torch sees {gpus}. {remedy}, or set RAY_ADDRESS.")
    lacking = [*_missing_packages(config), *_missing_files(config, launch)]
    if lacking and not for_elsewhere:
        raise UsageError(lacking[0])
    actor = config.actor_rollout_ref.actor
    if actor.strategy == "megatron" and actor.megatron.vanilla_mbridge:
        _check_mbridge(config.actor_rollout_ref.model)
    return [f"on this machine, {text}" for text in lacking]


def _check_mbridge(model: DictConfig) -> None:
    remedy = "Install megatron-bridge, or use TRAIN_BACKEND=fsdp2."
    if model.lora.rank > 0:
        raise UsageError(f"mbridge cannot train LoRA (actor_rollout_ref.model.lora.rank). {remedy}")
    settings = model_settings(str(model.path))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UsageError(f"MODEL_PATH={model.path} scales its RoPE, which mbridge silently ignores. {remedy}")


def _missing_packages(config: DictConfig) -> list[str]:
    rollout = config.actor_rollout_ref.rollout
    needs = [f"INFER_BACKEND={rollout.name}", f"TRAIN_BACKEND={config.actor_rollout_ref.actor.strategy}"]
    needs += ["MODE=async"] if rollout.checkpoint_engine.backend == "nccl" else []
    return [
        f"{setting} needs {module}, which is not installed. In verl_ext's checkout, run {command}."
        for setting, (module, command) in _PACKAGES.items()
        if setting in needs and not installed(module)
    ]


def _missing_files(config: DictConfig, launch: Launch) -> Iterator[str]:
    for key in () if launch.train_file else ("data.train_files", "data.val_files"):
        files = OmegaConf.select(config, key)
        for name in map(str, files if OmegaConf.is_list(files) else [files]):
            if name.startswith(TASK_PREFIX):
                if name not in TASK_FILES:
                    raise unknown_name(key, name, TASK_FILES)
            elif "://" not in name and "*" not in name and not Path(name).expanduser().exists():
                yield f"{key}={name} does not exist. Give a file in verl's columns, or any in TRAIN_FILE."
    model = str(config.actor_rollout_ref.model.path)
    if model.startswith(("/", ".", "~")) and not (Path(model).expanduser() / "config.json").is_file():
        remedy = "Give a transformers folder, or a name on huggingface.co."
        yield f"MODEL_PATH={model} has no config.json. {remedy}"
