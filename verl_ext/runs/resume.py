"""Whether a config may go on from the run that a folder holds, and which changes are the user's."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import within
from verl_ext.common.secrets import values_differ
from verl_ext.errors import UsageError
from verl_ext.runs.checkpoint import SEAL, find_damage
from verl_ext.runs.folder import PROMPT_ORDER, SAVED, RunFolder
from verl_ext.runs.inputs import DATA, Inputs, changed_inputs, stored_inputs
from verl_ext.runs.log import Metrics
from verl_ext.runs.settings import CHOSEN, GROUPS, settings_of_run

_SHOWN = 8
# Logged by a run that its epochs end.
STEPS_PER_EPOCH = "training/steps_per_epoch"

Flat = Mapping[str, Any]


@dataclass(frozen=True)
class Origin:
    """Which settings of a start are the user's doing."""

    groups: list[str]
    chosen: list[str]
    """The keys that differ from this release's defaults for those config groups."""
    named: Collection[str]
    """The keys of the overrides."""

    @classmethod
    def of(cls, settings: Flat, defaults: Flat, groups: list[str], named: Collection[str]) -> "Origin":
        chosen = (key for key in {*defaults, *settings} if defaults.get(key) != settings.get(key))
        return cls(groups, sorted(chosen), named)

    def section(self) -> dict[str, Any]:
        return {"origin": {"groups": self.groups, "chosen": self.chosen}}

    def is_by_a_release(self, key: str, before: Flat) -> bool:
        """For a key that differs from the earlier start's."""
        named = within(key, *self.named)
        if key not in before:
            return not (named and key in self.chosen)
        # Otherwise only a value that was the default then, and is the default now.
        chosen = (*(before.get(CHOSEN, [key]) or ()), *self.chosen)
        return before.get(GROUPS) == self.groups and not named and key not in chosen


def last_step(settings: Flat, metrics: Metrics) -> float:
    """Where the run ends, by its steps or, once a step has told how long they are, by its epochs."""
    per_epoch = metrics[max(metrics)].get(STEPS_PER_EPOCH) if metrics else None
    by_epochs = per_epoch and per_epoch * settings.get("trainer.total_epochs", 0)
    return min(settings.get("trainer.total_training_steps") or math.inf, by_epochs or math.inf)


def check_resumable(folder: RunFolder, now: Flat, origin: Origin) -> None:
    _check_log(folder, now)
    saved, metrics = folder.read_config(), folder.read_metrics()
    if saved is None and folder.metrics_file.exists():
        raise folder.refusal(f"{folder.metrics_file} is not from a verl_ext run, or config.yaml is missing.")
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
    ended = max(metrics) >= last_step(before, metrics)
    if not folder.whole_checkpoints() and (ended or any(SAVED in data for data in metrics.values())):
        raise UsageError(
            f"{folder.path} holds {max(metrics)} steps, and {folder.checkpoints} has no checkpoint of them. "
            "Starting again would overwrite its metrics. Put the checkpoint back, or set another RUN_DIR."
        )
    check_same_run(folder, before, now, origin)
    _check_last_checkpoint(folder, now)


def check_inputs(folder: RunFolder, now: Flat, inputs: Inputs) -> list[str]:
    """A run that has steps left may go on with repaired code, and its config says so. Returns warnings."""
    step = folder.last_checkpoint()
    before = stored_inputs(folder.read_config()) if step else {}
    finished = step >= last_step(now, folder.read_metrics())
    if refused := changed_inputs(before, inputs) if finished else changed_inputs(before, inputs, DATA):
        raise UsageError(
            f"{folder.path} holds a run with other content in {', '.join(refused)}. "
            "Set another RUN_DIR, or restore that."
        )
    return [
        f"{name} has changed, and steps 1 to {step} were trained with the earlier one."
        for name in changed_inputs(before, inputs)
    ]


def _check_log(folder: RunFolder, now: Flat) -> None:
    """A checkpoint that the log has lost would be trained over."""
    if not folder.metrics_file.exists() and any(folder.checkpoints.glob("global_step_*")):
        raise folder.refusal(f"{folder.checkpoints} holds checkpoints, but {folder.metrics_file} is missing.")
    sealed = [step for step in folder.saved_steps() if (folder.checkpoint(step) / SEAL).exists()]
    metrics, whole = folder.read_metrics(), folder.last_checkpoint()
    # Only the step after the last record can have been under way, or the first after another's checkpoint.
    under_way = math.inf if now.get("trainer.resume_from_path") else max(metrics, default=0) + 1
    for step in reversed(folder.saved_steps()):
        if step > (whole if step in sealed else under_way):
            raise folder.refusal(f"{folder.metrics_file} has lost the record of step {step}, which is saved.")


def _check_last_checkpoint(folder: RunFolder, now: Flat) -> None:
    queue = ["transfer_queue"] * str(now.get("trainer.v1.trainer_mode")).endswith("async")
    *earlier, step = 0, *folder.whole_checkpoints()
    if step and (damage := find_damage(checkpoint := folder.checkpoint(step), [PROMPT_ORDER, *queue])):
        back = f"move {checkpoint} away to go on from step {earlier[-1]}"
        way_on = back if earlier[-1] else "set another RUN_DIR to start again"
        meant = f" If no weight or state is affected, remove {SEAL} there." * (checkpoint / SEAL).exists()
        raise UsageError(f"{damage} Put it back, or {way_on}.{meant}")


def check_start(now: Flat) -> None:
    """Of a run that begins from another's checkpoint."""
    step = check_start_is_whole(now)
    if step is not None and not now.get("trainer.val_only") and step >= last_step(now, {}):
        start = now["trainer.resume_from_path"]
        raise UsageError(f"{start} has trained all the steps. For more, raise trainer.total_training_steps.")


def check_start_is_whole(now: Flat) -> int | None:
    """Returns the checkpoint's step, where this machine can see it."""
    start, trains = Path(now.get("trainer.resume_from_path") or ""), not now.get("trainer.val_only")
    if not start.is_dir():
        return None
    if not (step := start.name.rpartition("global_step_")[2]).isdecimal():
        raise UsageError(f"trainer.resume_from_path={start} must name a folder global_step_N.")
    if damage := find_damage(start, [PROMPT_ORDER] * trains):
        raise UsageError(f"{damage} Put it back, or set another trainer.resume_from_path.")
    return int(step)


def check_same_run(folder: RunFolder, before: Flat, now: Flat, origin: Origin) -> None:
    changed = [key for key in _changed(before, now) if not origin.is_by_a_release(key, before)]
    if changed:
        lines = [f"{folder.config_file} holds a run with other settings. Set another RUN_DIR, or restore:"]
        lines += [f"  {key}: {before.get(key)} there, {now.get(key)} now" for key in changed[:_SHOWN]]
        lines += [f"  and {len(changed) - _SHOWN} more"] if len(changed) > _SHOWN else []
        raise UsageError("\n".join(lines))


def earlier_defaults(before: Flat, now: Flat, origin: Origin) -> dict[str, Any]:
    """The defaults that a run began with, where a release has changed them since."""
    keys = (key for key in _changed(before, now) if key in before and key in now)
    return {key: before[key] for key in keys if origin.is_by_a_release(key, before)}


def _changed(before: Flat, now: Flat) -> list[str]:
    keys = {**before, **now}
    return [key for key in keys if values_differ(before.get(key), now.get(key)) and meaning(key).fixed]
