"""Each run on its own: its result, what befell it, its curves, and the tokens and time that it took."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from verl_ext.common.overrides import ROLLOUT
from verl_ext.runs.curves import GENERATED_TOKENS, STEP_SECONDS, Curve
from verl_ext.runs.health import COLLAPSES
from verl_ext.studies.comparison.loading import Run
from verl_ext.studies.comparison.matching import unfinished
from verl_ext.studies.comparison.measures import CURVES, comparable_curves

COLLAPSED, ROLLED_BACK, STOPPED = "collapsed", "rolled back", "stopped early"
EVENT_OF_FINDING = dict.fromkeys(COLLAPSES, COLLAPSED) | {"rollback": ROLLED_BACK}
# verl logs these counts in a step that generated more responses than it trained on.
_WASTED = ("off_policy/evicted", "rollout_failure/evicted", "filter_groups/evicted")


def describe_runs(
    runs: Sequence[Run],
    left_out: Sequence[Run],
    cells: Mapping[str, Any],
    health: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """Describe all runs, with all their steps, also those that the means leave out."""
    short = unfinished(runs)
    # While no run has finished, none has stopped early.
    stopped = short if len(short) < len(runs) else left_out
    curves = {title: _curves(runs, patterns) for title, patterns in CURVES.items()}
    described = []
    for place, run in enumerate(runs):
        events = {EVENT_OF_FINDING.get(finding["kind"]) for finding in health if finding["run"] == place}
        values = cells.get(run.arm, {}).get("by_seed", {})
        entry = {
            "arm": run.arm,
            "seed": run.seed,
            "name": run.name.removeprefix(f"{run.arm}, "),
            "value": values.get(str(run.path) if run.seed is None else run.seed),
            "counted": run not in left_out,
            "events": sorted(filter(None, [*events, STOPPED if run in stopped else None])),
            "steps": list(run.metrics),
            "curves": {title: _column(run, found[run]) for title, found in curves.items() if run in found},
            "totals": _totals(run),
        }
        described.append(entry)
    return described


def _curves(runs: Sequence[Run], patterns: Iterable[str]) -> dict[Run, Curve]:
    steps = range(max(run.last_step for run in runs) + 1)
    return max((comparable_curves(runs, pattern, steps) for pattern in patterns), key=len)


def _column(run: Run, curve: Curve) -> list[float | None]:
    return [curve[step] if math.isfinite(curve.get(step, math.nan)) else None for step in run.metrics]


def _totals(run: Run) -> dict[str, list[float]]:
    """Return the tokens generated and the seconds spent up to each step, if they are known for every step."""
    if sum(step > 0 for step in run.metrics) < run.last_step:
        return {}
    responses, abandoned = _responses_in_a_step(run), run.abandoned("seconds")
    amounts: dict[str, list[float]] = {"tokens": [], "seconds": []}
    for step, data in run.metrics.items():
        tokens = data.get(GENERATED_TOKENS, responses * _mean_length(data))
        amounts["tokens"].append(tokens if step else 0)
        amounts["seconds"].append(data.get(STEP_SECONDS, math.nan) + abandoned.get(step, 0) if step else 0)
    return {axis: list(accumulate(each)) for axis, each in amounts.items() if math.isfinite(sum(each))}


def _responses_in_a_step(run: Run) -> float:
    """Return NaN if that is unknown, or if the run generates responses that it does not train on."""
    prompts, samples = (run.settings.get(key) for key in ("data.train_batch_size", f"{ROLLOUT}.n"))
    baselines = run.settings.get("algorithm.adv_estimator") == "remax"
    if baselines or run.settings.get("algorithm.filter_groups.enable"):
        return math.nan
    return prompts * samples if isinstance(prompts, int) and isinstance(samples, int) else math.nan


def _mean_length(data: Mapping[str, float]) -> float:
    """Return NaN if verl's mean has a tool's tokens in it, or may leave out some responses."""
    uses_tools = data.get("num_turns/max", 0) > 2
    lacking = data.get("reward/failed_frac") or any(data.get(f"training/{name}_samples") for name in _WASTED)
    return math.nan if uses_tools or lacking else data.get("response_length/mean", math.nan)
