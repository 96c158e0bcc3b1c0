"""Survive a collapse: keep the last healthy checkpoint, and stop the run or roll it back.

Every decision follows from the folder's log and config, so the trainer, the launcher and a later start agree.
"""

import math
import shlex
import shutil

from verl_ext.common.overrides import literal
from verl_ext.common.wording import count
from verl_ext.errors import UsageError
from verl_ext.runs.checkpoint import link_tree
from verl_ext.runs.collapse import RECENT, RewardHistory
from verl_ext.runs.curves import GENERATED_TOKENS, REWARD, STEP_SECONDS, curve
from verl_ext.runs.folder import SAVED, RunFolder
from verl_ext.runs.health import COLLAPSES, Finding, findings, judged_steps
from verl_ext.runs.log import Metrics
from verl_ext.runs.resume import last_step, start_step
from verl_ext.runs.settings import (
    GIVEN,
    RATE,
    ROLLBACKS,
    Rollback,
    Settings,
    current_rates,
    rate_scale,
    settings_of_run,
)

ON_COLLAPSE = "verl_ext.on_collapse"
# A later checkpoint is preferred to the one with the highest reward if it earns this share of that.
_NEARLY_THE_BEST = 0.95


class Collapsed(UsageError):
    """The run has collapsed, and must not go on as it is."""


def ongoing_collapse(metrics: Metrics, settings: Settings) -> Finding | None:
    """Return the collapse that still holds, unless the run has branched from the middle of it."""
    past = {step: data for step, data in metrics.items() if step <= start_step(settings)}
    inherited = {(found.kind, found.step) for found in _collapses(past, settings)}
    ongoing = (found for found in _collapses(metrics, settings) if found.end is None)
    return next((found for found in ongoing if (found.kind, found.step) not in inherited), None)


def _collapses(metrics: Metrics, settings: Settings) -> list[Finding]:
    return [found for found in findings(metrics, settings) if found.kind in COLLAPSES]


def steps_until_judged(settings: Settings) -> int:
    """Return how many steps after a checkpoint its reward is known."""
    return _lag(settings) + RECENT


def _lag(settings: Settings) -> int:
    """A step's responses come from the weights of the step before, or from this many steps earlier still."""
    return settings.get("verl_ext.max_lag") or 0


def _rewards_of_checkpoints(metrics: Metrics, settings: Settings) -> dict[int, float | None]:
    """Return the reward of each step that was saved outside a collapse, or None if it is not known yet."""
    history, lag = RewardHistory(judged_steps(metrics, settings), None), _lag(settings)
    spans = [(one.step - 1 - lag, (one.end or math.inf) + RECENT) for one in _collapses(metrics, settings)]
    return {
        step: history.level_after(step + lag)
        for step, data in metrics.items()
        if SAVED in data and not any(first <= step < stop for first, stop in spans)
    }


def _healthy_and_next(folder: RunFolder, metrics: Metrics, settings: Settings) -> list[int]:
    """Return the last checkpoint with nearly the best reward, then the first whose reward is not known."""
    rewards = _rewards_of_checkpoints(metrics, settings)
    known = {step: reward for step, reward in rewards.items() if reward is not None}
    enough = _NEARLY_THE_BEST * max(known.values(), default=0)
    kept = [step for step in folder.usable_checkpoints(metrics) if step in rewards]
    ranked = sorted(known.keys() & kept, key=lambda step: (min(known[step], enough), step))
    return ranked[-1:] + [step for step in kept if step not in known][:1]


def last_healthy(folder: RunFolder, metrics: Metrics, settings: Settings) -> int | None:
    return next(iter(_healthy_and_next(folder, metrics, settings)), None)


def checkpoints_to_spare(folder: RunFolder, settings: Settings) -> list[int]:
    """Return the checkpoints that the run may still have to go back to."""
    metrics = folder.read_metrics()
    ended_well = max(metrics) >= last_step(settings, metrics) and not ongoing_collapse(metrics, settings)
    return [] if ended_well or not curve(metrics, REWARD) else _healthy_and_next(folder, metrics, settings)


def branch_advice(folder: RunFolder, metrics: Metrics, settings: Settings) -> str:
    """Say how to continue from the last healthy checkpoint, with a tenth of the learning rate."""
    step = last_healthy(folder, metrics, settings)
    if step is None:
        return "No checkpoint is from before the collapse."
    rate = f"{RATE}={current_rates(settings).get(RATE, 0) / 10:.6g}"
    opening = f"The last healthy checkpoint is that of step {step}. To continue from there,"
    if GIVEN in settings:
        return f"{opening} run: {shlex.join(['verl-ext', 'train', '--from', f'{folder.path}@{step}', rate])}"
    paths = {
        "trainer.resume_from_path": str(folder.checkpoint(step)),
        "trainer.default_local_dir": f"{folder.checkpoints}_from_{step}",
        "++verl_ext.run_dir": f"{folder.path}_from_{step}",
    }
    words = ["trainer.resume_mode=resume_path", *(f"{key}={literal(path)}" for key, path in paths.items())]
    return f"{opening} add to your script: {shlex.join([*words, rate])}"


def stop_if_collapsed(folder: RunFolder, settings: Settings) -> None:
    """Raise `Collapsed` if a collapse holds, the run has steps left, and it is set to act on that."""
    action = settings.get(ON_COLLAPSE, "warn")
    if action == "warn":
        return
    metrics = folder.read_metrics()
    collapse = ongoing_collapse(metrics, settings)
    if collapse and max(metrics) < last_step(settings, metrics):
        used = len(settings.get(ROLLBACKS, ()))
        after = f", after {count(used, 'rollback')}" if used else ""
        raise Collapsed(
            f"The run stopped at step {max(metrics)}{after}: {collapse.kind}, from step {collapse.step}.\n"
            f"{branch_advice(folder, metrics, settings)}\n"
            f"To resume it as it is, set {ON_COLLAPSE}=warn."
        )


def due_rollback(folder: RunFolder, settings: Settings) -> Rollback | None:
    """Return the rollback that a kill has interrupted, or else the one that the log calls for."""
    number = len(settings.get(ROLLBACKS, ())) + 1
    if begun := folder.abandoned(number).read_config():
        return settings_of_run(begun)[ROLLBACKS][-1]
    if settings.get(ON_COLLAPSE) != "rollback" or number > settings["verl_ext.max_rollbacks"]:
        return None
    metrics = folder.read_metrics()
    collapse = ongoing_collapse(metrics, settings)
    if collapse is None:
        return None
    step = last_healthy(folder, metrics, settings)
    # Step 0 is always there to go back to, but not for a run that began at a later one.
    if step is None and start_step(settings):
        return None
    abandoned = {number: data for number, data in metrics.items() if number > (step or 0)}
    return Rollback(
        cause=collapse.kind,
        from_step=max(metrics),
        to_step=step or 0,
        lr_scale=rate_scale(settings) * settings["verl_ext.rollback_lr_factor"],
        tokens=sum(curve(abandoned, GENERATED_TOKENS).values()),
        seconds=sum(curve(abandoned, STEP_SECONDS).values()),
    )


def roll_back(folder: RunFolder, rollback: Rollback) -> None:
    """Keep the run as it is in a subfolder, and cut it back to the checkpoint from which it then resumes.

    The rollback is decided once that subfolder exists, and all that follows can be repeated after a kill.
    """
    config, step = folder.read_config() or {}, rollback["to_step"]
    config["origin"]["rollbacks"] = [*config["origin"].get("rollbacks", ()), rollback]
    aside = folder.abandoned(len(config["origin"]["rollbacks"]))
    if not aside.path.exists():
        if step:
            # This checks its files while the later checkpoints are still there.
            folder.chosen_checkpoint(step)
        draft = RunFolder(aside.path.with_name(".draft"))
        shutil.rmtree(draft.path, ignore_errors=True)
        inside = {"default_local_dir": f"{config['verl_ext']['run_dir']}/checkpoints"}
        draft.write_config(config | {"trainer": config["trainer"] | inside}, config["versions"])
        best = folder.best_checkpoint() or 0
        folder.copy_to(draft, rollback["from_step"], best if best > step else None)
        for inputs in filter(lambda path: path.is_dir(), (folder.path / "data", folder.path / "rewards")):
            link_tree(inputs, draft.path / inputs.name)
        draft.path.rename(aside.path)
    folder.delete_checkpoints(saved for saved in folder.saved_steps() if saved > step)
    folder.drop_after(step)
    folder.write_config(config, config["versions"])
