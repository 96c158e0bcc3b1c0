"""Have the model on disk before Ray starts, so that no worker needs the network."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects
from omegaconf import DictConfig

from verl_ext.data.cells import Messages
from verl_ext.data.prepare import CountTokens
from verl_ext.errors import UsageError
from verl_ext.integration.config.compose import plain

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Other formats, and the logs of its training, which a mirror may list and not serve.
_NOT_THE_MODEL = ["*/*", "*_results.json", "trainer_state.json"]
_TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_HUB_SECONDS = 10
_HEADER_BYTES = 100 << 20


def local_model(config: DictConfig) -> str:
    model = config.actor_rollout_ref.model
    name = str(model.path)
    if "://" in name:
        return name
    _local_tokenizer(name, needs_template=not (model.custom_chat_template or model.tokenizer_path))
    if folder := _on_disk(name, *_TOKENIZER_FILES, "model.safetensors"):
        return str(folder)
    folder = _download(name, [*_SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        _download(name, ["pytorch_model*.bin"])
    return str(folder)


def _local_tokenizer(name: str, needs_template: bool) -> Path:
    """A folder with all of the model but its weights."""
    folder = _on_disk(name, *_TOKENIZER_FILES) or _download(name, _SMALL_FILES)
    settings = folder / "tokenizer_config.json"
    in_settings = settings.is_file() and "chat_template" in settings.read_text(encoding="utf-8")
    if needs_template and not in_settings and not any(folder.glob("chat_template.*")):
        raise UsageError(
            f"MODEL_PATH={name} has no chat template. "
            "Use an instruction-tuned model, or set actor_rollout_ref.model.custom_chat_template."
        )
    return folder


def token_counter(model: str, trust_remote_code: bool, options: dict[str, Any]) -> CountTokens:
    folder = _local_tokenizer(model, needs_template=not options.get("chat_template"))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer of {model}: {str(error).splitlines()[0]}") from error

    def count_tokens(prompts: Sequence[Messages]) -> list[int]:
        settings = options | {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        return list(map(len, tokenizer.apply_chat_template(list(prompts), **settings)))

    return count_tokens


def model_settings(config: DictConfig, download: bool) -> dict[str, Any]:
    """A model's config.json. Empty if it is out of reach, which is for other checks to report."""
    name = str(config.actor_rollout_ref.model.hf_config_path or config.actor_rollout_ref.model.path)
    with suppress(ValueError, OSError):
        if folder := _on_disk(name, "config.json") or (download and _download(name, ["config.json"])):
            return json.loads((folder / "config.json").read_bytes())
    return {}


def check_reachable(key: str, name: str) -> None:
    """For a model that a worker loads, which would be the first to find that there is none."""
    if "://" not in name and not _on_disk(name, "config.json"):
        _download(name, ["config.json"], key)


def text_settings(config: DictConfig, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of `model_settings` that hold for the language model, with the config's overrides."""
    given = plain(config.actor_rollout_ref.model.override_config)
    return stored | (stored.get("text_config") or {}) | given | (given.get("model_config") or {})


def count_parameters(name: str) -> int | None:
    """From the weights' headers, or before their download from the hub's record, if either tells."""
    folder = _on_disk(name, "config.json")
    with suppress(Exception):
        if folder and (files := list(folder.glob("*.safetensors"))):
            return sum(map(_parameters_in, files))
        if not Path(name).expanduser().is_dir():
            return model_info(name, timeout=_HUB_SECONDS).safetensors.total  # type: ignore[union-attr]
    return None


def _parameters_in(weights: Path) -> int:
    with weights.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _HEADER_BYTES)))
    return sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")


def _on_disk(name: str, *files: str) -> Path | None:
    """A local folder, or the cache's if it has these files. The hub is not asked."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    with suppress(ValueError):
        cached = [try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
    return None


def _download(name: str, patterns: list[str], key: str = "MODEL_PATH") -> Path:
    try:
        with suppress(HfHubHTTPError):
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_NOT_THE_MODEL))
        # Some mirrors serve a model's files, and not the listing that a snapshot asks for.
        files = [file.rfilename for file in model_info(name).siblings or ()]
        wanted = filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=_NOT_THE_MODEL)
        return [Path(hf_hub_download(name, file)) for file in ("config.json", *wanted)][0].parent  # noqa: RUF015
    except Exception as error:
        raise UsageError(
            f"Cannot download {key}={name}: {str(error).strip().splitlines()[0]} "
            "Check the name and the connection, or give a local folder."
        ) from error
