"""Whether a config may go on from the run that a folder holds, and which changes are the user's."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from verl_ext.errors import UsageError
from verl_ext.runs.folder import SAVED, RunFolder
from verl_ext.runs.settings import CHOSEN, FREE_TO_CHANGE, GROUPS, settings_of_run

_SHOWN = 8

Flat = Mapping[str, Any]


def check_resumable(folder: RunFolder, now: Flat, named: Collection[str]) -> None:
    """`named` has the keys of the overrides."""
    saved = folder.read_config()
    metrics = folder.read_metrics()
    if not folder.metrics_file.exists() and any(folder.checkpoints.glob("global_step_*")):
        raise UsageError(
            f"{folder.checkpoints} holds checkpoints, but {folder.metrics_file} is missing. "
            "Set another RUN_DIR, and to start from one of them, "
            "trainer.resume_mode=resume_path trainer.resume_from_path=CHECKPOINT."
        )
    if saved is None and folder.metrics_file.exists():
        raise UsageError(
            f"{folder.path} holds a metrics.jsonl that is not from a verl_ext run. Set another RUN_DIR."
        )
    if saved is None or not any(step > 0 for step in metrics):
        return
    if now["trainer.resume_mode"] == "disable":
        raise UsageError(
            f"trainer.resume_mode=disable would overwrite the run in {folder.path}. Set another RUN_DIR."
        )
    before, start = settings_of_run(saved), "trainer.resume_from_path"
    if now.get("trainer.val_only") or now.get(start) != before.get(start):
        raise UsageError(
            f"{folder.path} goes on from its own last checkpoint. To validate one, or start from another, "
            "set another RUN_DIR and trainer.resume_mode=resume_path trainer.resume_from_path=CHECKPOINT."
        )
    ended = max(metrics) >= (before.get("trainer.total_training_steps") or math.inf)
    if not folder.whole_checkpoints() and (ended or any(SAVED in data for data in metrics.values())):
        raise UsageError(
            f"{folder.path} holds {max(metrics)} steps, and {folder.checkpoints} has no checkpoint of them. "
            "Starting again would overwrite its metrics. Put the checkpoint back, or set another RUN_DIR."
        )
    check_same_run(folder, before, now, named)


def check_same_run(folder: RunFolder, before: Flat, now: Flat, named: Collection[str]) -> None:
    changed = [key for key in _changed(before, now) if not _by_a_release(key, before, now, named)]
    if changed:
        lines = [f"{folder.path} holds a run with other settings. Set another RUN_DIR, or restore:"]
        lines += [f"  {key}: {before.get(key)} there, {now.get(key)} now" for key in changed[:_SHOWN]]
        lines += [f"  and {len(changed) - _SHOWN} more"] if len(changed) > _SHOWN else []
        raise UsageError("\n".join(lines))


def earlier_defaults(before: Flat, now: Flat, named: Collection[str]) -> dict[str, Any]:
    """The defaults that a run began with, where a release has changed them since."""
    keys = (key for key in _changed(before, now) if key in before and key in now)
    return {key: before[key] for key in keys if _by_a_release(key, before, now, named)}


def _changed(before: Flat, now: Flat) -> list[str]:
    keys = {**before, **now}
    return [key for key in keys if before.get(key) != now.get(key) and not FREE_TO_CHANGE.search(key)]


def _by_a_release(key: str, before: Flat, now: Flat, named: Collection[str]) -> bool:
    is_named = any(f"{key}.".startswith(f"{name}.") for name in named)
    if key not in before:
        return not (is_named and key in now[CHOSEN])
    # Otherwise only a value that was the default then, and is the default now.
    same_groups = before.get(GROUPS) == now[GROUPS]
    return same_groups and not is_named and key not in before[CHOSEN] and key not in now[CHOSEN]
