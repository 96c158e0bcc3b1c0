"""Checks of a config against this machine: its devices, its packages, its files."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile

from omegaconf import DictConfig, OmegaConf

from verl_ext.data.tasks import TASK_FILES, TASK_PREFIX
from verl_ext.errors import UsageError, unknown_name
from verl_ext.integration.config import attention
from verl_ext.integration.config.facts import absent_reward_file, other_models, tool_files
from verl_ext.launch.machine import installed, local_ranks
from verl_ext.launch.variables import Launch

_PACKAGES = {
    "INFER_BACKEND=vllm": ("vllm", "pip install '.[vllm]'"),
    "INFER_BACKEND=sglang": ("sglang", "pip install sglang==0.5.12, then pip install . transformers==5.9.0"),
    "TRAIN_BACKEND=megatron": ("megatron.core", "pip install '.[mbridge]'"),
    "MODE=async": ("cupy", "pip install '.[async]'"),
}


def check_machine(config: DictConfig, launch: Launch, dry_run: bool) -> list[str]:
    """Refuse what this machine lacks. A dry run for GPUs on a machine without any only warns of it."""
    gpus, ranks = launch.gpus, local_ranks(config)
    for_elsewhere = dry_run and not launch.on_cpu and not gpus
    if not launch.on_cpu and launch.cluster is None and not for_elsewhere and ranks > gpus:
        remedy = "Lower NGPUS_PER_NODE" if gpus else "Use DEVICE=cpu, add --dry-run to see the plan"
        raise UsageError(f"The run needs {ranks} GPUs, and torch sees {gpus}. {remedy}, or set RAY_ADDRESS.")
    lacking = [
        *_missing_packages(config),
        *_missing_flash_attn(config),
        *_missing_files(config, launch),
        *_unwritable(config),
    ]
    if lacking and not for_elsewhere:
        raise UsageError(lacking[0])
    return [f"on this machine, {text}" for text in lacking]


def _missing_packages(config: DictConfig) -> list[str]:
    rollout = config.actor_rollout_ref.rollout
    needs = [f"INFER_BACKEND={rollout.name}", f"TRAIN_BACKEND={config.actor_rollout_ref.actor.strategy}"]
    needs += ["MODE=async"] if rollout.checkpoint_engine.backend == "nccl" else []
    return [
        f"{setting} needs {module}, which is not installed. In verl_ext's checkout, run {command}."
        for setting, (module, command) in _PACKAGES.items()
        if setting in needs and not installed(module)
    ]


def _missing_flash_attn(config: DictConfig) -> Iterator[str]:
    key = "actor_rollout_ref.actor.megatron.override_transformer_config.attention_backend"
    if OmegaConf.select(config, key) == "flash" and not attention.has_flash_attn():
        yield f"Megatron needs flash-attn, which is not installed. Install it, or set {key}=fused."


def _unwritable(config: DictConfig) -> Iterator[str]:
    places = {
        "RUN_DIR": config.verl_ext.run_dir,
        "trainer.default_local_dir": config.trainer.default_local_dir,
    }
    for name, folder in places.items():
        try:
            TemporaryFile(dir=next(filter(Path.exists, (Path(folder), *Path(folder).parents)))).close()
        except OSError as error:
            yield f"{name}={folder} cannot be written: {error.strerror}. Set another."
            return


def _missing_files(config: DictConfig, launch: Launch) -> Iterator[str]:
    for key in () if launch.train_file else ("data.train_files", "data.val_files"):
        files = OmegaConf.select(config, key)
        for name in map(str, files if OmegaConf.is_list(files) else [files]):
            if name.startswith(TASK_PREFIX):
                if name not in TASK_FILES:
                    raise unknown_name(key, name, TASK_FILES)
            elif "://" not in name and "*" not in name and not Path(name).expanduser().exists():
                yield f"{key}={name} does not exist. Give a file in verl's columns, or any in TRAIN_FILE."
    if reward := absent_reward_file(config):
        yield f"Cannot load the reward function: {reward} does not exist. Give a file that every node has."
    # On a cluster a relative path is the workers'.
    for key, file in tool_files(config).items() if launch.cluster is None else ():
        if not Path(file).is_file():
            yield f"{key}={file} does not exist. Give the file that declares the tools."
    models = {"MODEL_PATH": config.actor_rollout_ref.model.path} | other_models(config)
    for key, model in models.items():
        if str(model).startswith(("/", ".", "~")) and not Path(model, "config.json").expanduser().is_file():
            remedy = "Give a transformers folder, or a name on huggingface.co."
            yield f"{key}={model} has no config.json. {remedy}"
