"""Have the model on disk before Ray starts, so that no worker needs the network."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_ext.errors import UsageError

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def local_model(config: DictConfig) -> str:
    name = str(config.actor_rollout_ref.model.path)
    if "://" in name:
        return name
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        folder = _download(name)
    _check_chat_template(folder, config)
    return str(folder)


def model_settings(name: str) -> dict[str, Any]:
    """A model's config.json, if it is on this machine already."""
    from huggingface_hub import try_to_load_from_cache

    file = Path(name).expanduser() / "config.json"
    if not file.is_file():
        with suppress(ValueError):
            file = Path(str(try_to_load_from_cache(name, "config.json")))
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        # A model in one file that is in the cache is used without asking the hub.
        files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        cached = [try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        folder = Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:
        raise UsageError(
            f"Cannot download MODEL_PATH={name}: {str(error).strip().splitlines()[0]} "
            "Check the name and the connection, or give a local folder."
        ) from error
    return folder


def _check_chat_template(folder: Path, config: DictConfig) -> None:
    model = config.actor_rollout_ref.model
    if model.custom_chat_template or model.tokenizer_path or any(folder.glob("chat_template.*")):
        return
    settings = folder / "tokenizer_config.json"
    if not settings.is_file() or "chat_template" not in settings.read_text(encoding="utf-8"):
        raise UsageError(
            f"MODEL_PATH={model.path} has no chat template. "
            "Use an instruction-tuned model, or set actor_rollout_ref.model.custom_chat_template."
        )
