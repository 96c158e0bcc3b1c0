"""Which runs, and which of their steps, can be held against each other."""

import math
from collections.abc import Sequence

from verl_ext.errors import UsageError
from verl_ext.runs.resume import last_step
from verl_ext.studies.comparison.loading import Run

# Without a config, a run counts as stopped early below this share of the longest in its arm.
_NEARLY_ALL = 0.8


def stopped_early(runs: Sequence[Run]) -> list[Run]:
    """They would cut all the others short, so they are left out wherever a comparison remains."""

    def finished(run: Run) -> bool:
        longest = max(other.last_step for other in runs if other.arm == run.arm)
        planned = last_step(run.settings, run.metrics)
        return run.last_step >= (planned if math.isfinite(planned) else max(_NEARLY_ALL * longest, 1))

    complete = {run.arm for run in runs if finished(run)}
    spare = [run for run in runs if not finished(run) and (run.arm in complete or len(complete) > 1)]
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
