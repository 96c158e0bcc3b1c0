"""Which runs, and which of their steps, can be held against each other."""

import math
from collections.abc import Sequence

from verl_ext.errors import UsageError
from verl_ext.runs.curves import Curve, finite_mean, logged
from verl_ext.runs.resume import last_step
from verl_ext.studies.comparison.loading import Run

# Without a config, a run counts as stopped early below this share of the longest.
_NEARLY_ALL = 0.8


def unfinished(runs: Sequence[Run]) -> list[Run]:
    nearly_all = max(_NEARLY_ALL * max(run.last_step for run in runs), 1)

    def needed(run: Run) -> float:
        planned = last_step(run.settings, run.metrics)
        return planned if math.isfinite(planned) else nearly_all

    return [run for run in runs if run.last_step < needed(run)]


def stopped_early(runs: Sequence[Run]) -> list[Run]:
    """They would cut all the others short, so they are left out wherever a comparison remains."""
    short = unfinished(runs)
    complete = {run.arm for run in runs if run not in short}
    spare = [run for run in short if run.arm in complete or len(complete) > 1]
    left_out = [run for run in runs if not run.last_step or run in spare]
    if len(left_out) == len(runs):
        raise UsageError("No run has a training step yet. Compare them once they have.")
    return left_out


def common_steps(runs: Sequence[Run], notes: list[str]) -> range:
    # Stock verl's log starts again at a resume.
    firsts = [min(step for step in run.metrics if step > 0) for run in runs]
    steps = range(max(firsts) if len(set(firsts)) > 1 else 0, min(run.last_step for run in runs) + 1)
    spans = ", ".join(sorted({f"{min(run.metrics)} to {run.last_step}" for run in runs}))
    if not steps:
        raise UsageError(f"The runs share no step: they have {spans}. Leave out the logs of resumed runs.")
    if any(step not in steps for run in runs for step in run.metrics):
        notes.append(
            f"The runs differ in length (steps {spans}). Only steps {steps[0]} to {steps[-1]} count."
        )
    return steps


def comparable_curves(runs: Sequence[Run], pattern: str, steps: range) -> dict[Run, Curve]:
    """The metric in each run that logs it, with NaN wherever the run lacks a value that it should have.

    That is where it has only some of the data sources that others have, and after its last value.
    """
    logs = {run: found for run in runs if (found := logged(run.metrics, pattern))}
    sources = {frozenset(values) for log in logs.values() for values in log.values()}
    partial = {some for some in sources for other in sources if some & other and other - some}
    every_step = sorted({step for log in logs.values() for step in log if step in steps})
    curves = {}
    for run, log in logs.items():
        points = {
            step: math.nan if frozenset(values) in partial else finite_mean(values.values())
            for step, values in log.items()
            if step in steps
        }
        last = max(log)
        curves[run] = points | {step: math.nan for step in every_step if step > last}
    return {run: points for run, points in curves.items() if points}
