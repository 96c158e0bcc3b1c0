"""Whether a config may go on from the run that a folder holds."""

import math
from collections.abc import Mapping
from typing import Any

from verl_ext.errors import UsageError
from verl_ext.runs.folder import SAVED, RunFolder
from verl_ext.runs.settings import FREE_TO_CHANGE, settings_of_run

_SHOWN = 8


def check_resumable(folder: RunFolder, config: Mapping[str, Any]) -> None:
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
    if config["trainer"]["resume_mode"] == "disable":
        raise UsageError(
            f"trainer.resume_mode=disable would overwrite the run in {folder.path}. Set another RUN_DIR."
        )
    before, now = settings_of_run(saved), settings_of_run(config)
    if now.get("trainer.val_only") or now.get("trainer.resume_from_path") != before.get(
        "trainer.resume_from_path"
    ):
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
    check_same_run(folder, before, now)


def check_same_run(folder: RunFolder, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [
        key for key in {**before, **now} if before.get(key) != now.get(key) and not FREE_TO_CHANGE.search(key)
    ]
    if changed:
        lines = [f"  {key}: {before.get(key)} there, {now.get(key)} now" for key in changed[:_SHOWN]]
        lines += [f"  and {len(changed) - _SHOWN} more"] if len(changed) > _SHOWN else []
        raise UsageError(
            "\n".join(
                [f"{folder.path} holds a run with other settings. Set another RUN_DIR, or restore:", *lines]
            )
        )
