"""A run folder can hold code. It runs only if this user trained that run, or says so."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import first_of
from verl_ext.errors import UsageError
from verl_ext.rewards.parts import PARTS_KEY
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.settings import flat_config

_BUILT_IN_REWARDS = ("verl_ext.rewards.graders", "verl_ext.rewards.shaping")


def remember_training(folder: RunFolder) -> None:
    # Without a home to write to, the user is asked for --trust.
    with suppress(OSError):
        marker = _marker(folder)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def check_trusted(folder: RunFolder, checkpoint: Path, settings: Sequence[str]) -> None:
    """`settings` are the run's keys that the command would use, and that can make code run."""
    if _marker(folder).exists():
        return
    if code := [*settings, *(str(file.relative_to(checkpoint)) for file in _pickles_with_code(checkpoint))]:
        raise UsageError(
            f"{folder.path} would run code, through {first_of(code)}, and there is no record that you "
            "trained it as it is now. If you trust where it came from, add --trust."
        )


def runs_code(key: str, value: Any) -> bool:
    """For a value that is not the launchers' default."""
    # Hydra calls whatever a `_target_` names, and an interpolation can read the environment.
    if any(sign in f"{key}={value}" for sign in ("_target_", "${")):
        return True
    if key.endswith(PARTS_KEY) and isinstance(value, list):
        return not all(isinstance(part, Mapping) and _is_built_in(part.get("function")) for part in value)
    return bool(value) and meaning(key).code


def _is_built_in(function: object) -> bool:
    return function is None or str(function).rpartition(":")[0] in _BUILT_IN_REWARDS


def _marker(folder: RunFolder) -> Path:
    """It is named by the run's random id, its config and the code in its folder, so the folder may move."""
    config = flat_config(folder.read_config() or {})
    code = [file.read_bytes().hex() for file in sorted(folder.path.glob("rewards/*.py"))]
    digest = hashlib.sha256(json.dumps([config, code], default=str).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl_ext", "trained", digest)


def _pickles_with_code(checkpoint: Path) -> Iterator[Path]:
    """verl unpickles the weights without restriction."""
    # It registers FSDP2's tensors as safe.
    import torch.distributed.tensor

    # Megatron's shards have an index that torch cannot vet.
    yield from sorted(checkpoint.glob("actor/**/.metadata"))
    for file in sorted(checkpoint.glob("actor/model_*")):
        try:
            unsafe = bool(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        except Exception:
            unsafe = True
        if unsafe:
            yield file
