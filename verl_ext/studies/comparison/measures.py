"""The rows of a comparison, each of which makes one number of a run, and its curves."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import Any

from verl_ext.runs.curves import (
    ACCURACY,
    ENTROPY,
    GENERATED_TOKENS,
    GENERATION_KL,
    REWARD,
    SIGNAL_SHARE,
    STEP_SECONDS,
    Curve,
    curve,
    finite_mean,
    logged,
)
from verl_ext.studies.comparison.intervals import difference
from verl_ext.studies.comparison.loading import Run

Reduction = Callable[[list[float]], float]
Arms = dict[str, list[Run]]
# This has a curve for each arm and seed.
Curves = dict[str, dict[Hashable, Curve]]


@dataclass(frozen=True)
class Measure:
    label: str
    patterns: Sequence[str]
    """The names of one metric, ours first and then stock verl's."""
    reduce: Reduction = fmean
    better: int = 0
    """1 if more is better, -1 if less is, and 0 if neither."""
    heavy_tailed: bool = False
    last_steps: float = math.inf
    """How many steps count, back from the last that has the metric. A log may have only some of them."""


def _actor_measures(*names: str, reduce: Reduction = fmean, heavy: bool = False) -> dict[str, Measure]:
    return {name: Measure(name, [f"actor/{name}"], reduce, heavy_tailed=heavy) for name in names}


TO_TARGET = "tokens_to_target"
MEASURES = {
    "average_reward": Measure("average training reward", [REWARD], better=1),
    "last_10_reward": Measure("training reward, last 10 steps", [REWARD], last_steps=10, better=1),
    "final_accuracy": Measure("final validation accuracy", [ACCURACY], last_steps=1, better=1),
    "average_accuracy": Measure("average validation accuracy", [ACCURACY], better=1),
    TO_TARGET: Measure("tokens generated to reach the target", [], better=-1),
    "generated_tokens": Measure("tokens generated", [GENERATED_TOKENS], math.fsum),
    "signal_frac": Measure("share of generated groups with signal", [SIGNAL_SHARE]),
    "final_generation_kl": Measure("final generation KL", GENERATION_KL, last_steps=1, better=-1),
    "average_generation_kl": Measure("average generation KL", GENERATION_KL, better=-1, heavy_tailed=True),
    "average_step_time": Measure("average step time, s", [STEP_SECONDS], better=-1, heavy_tailed=True),
    "last_10_step_time": Measure("step time, last 10 steps, s", [STEP_SECONDS], last_steps=10, better=-1),
    "response_length": Measure("average response length", ["response_length/mean"]),
    "validation_response_length": Measure(
        "average validation response length", ["val-aux/response_length/mean"]
    ),
    "final_entropy": Measure("final entropy", ENTROPY, last_steps=1),
    **_actor_measures("probs_ratio_max", "probs_ratio_clamped_max", reduce=max),
    **_actor_measures("pg_clipfrac", "pg_clipfrac_lower"),
    **_actor_measures("grpo_would_clip_frac", "would_clip_and_low_prob_frac"),
    **_actor_measures("policy_kl_error", "token_mult_prob_error", "grad_norm", heavy=True),
}
CURVES = {
    "validation accuracy": [ACCURACY],
    "training reward": [REWARD],
    "entropy": ENTROPY,
    "largest clamped ratio": ["actor/probs_ratio_clamped_max"],
    "response length": ["response_length/mean"],
    "generation KL": GENERATION_KL,
}


def make_rows(arms: Arms, steps: range, notes: list[str], target: float | None = None) -> dict[str, Any]:
    """`target` is the validation accuracy up to which tokens are counted."""
    rows, absent = {}, []
    for key, measure in MEASURES.items():
        if key == TO_TARGET:
            curves = _tokens_to_reach(target, arms, steps.start, notes)
        else:
            curves = _curves(arms, measure.patterns, steps)
        last = max((max(points) for seeds in curves.values() for points in seeds.values()), default=0)
        row = _row(measure, curves)
        # A value from before the first step says nothing about training.
        if not last or not row["arms"]:
            # Other trainers log few of the diagnostics, so only a missing reward or accuracy is news.
            if measure.better > 0:
                absent.append(measure.label)
            continue
        rows[key] = row
        lacking = {arm: len(arms[arm]) - len(row["arms"].get(arm, {}).get("by_seed", ())) for arm in arms}
        if any(lacking.values()):
            counts = ", ".join(f"{number} of {arm}" for arm, number in lacking.items() if number)
            notes.append(f"Runs without {measure.label}: {counts}.")
        if key == "final_accuracy" and last < steps[-1]:
            notes.append(f"The last validation that all runs have is that of step {last}.")
    if absent:
        notes.append(f"Missing from every run, or at no step that they share: {'; '.join(absent)}.")
    return rows


def _curves(arms: Arms, patterns: Sequence[str], steps: range) -> Curves:
    """Use the name of the metric that most runs have for all of them, because the names differ in meaning."""

    def under(pattern: str) -> Curves:
        found = comparable_curves([run for runs in arms.values() for run in runs], pattern, steps)
        return {
            arm: {_seed_or_path(run): found[run] for run in runs if run in found}
            for arm, runs in arms.items()
        }

    curves = max(map(under, patterns), key=lambda curves: sum(map(len, curves.values())))
    if ACCURACY not in patterns or not any(curves.values()):
        return curves
    shared = set.intersection(*(set(points) for seeds in curves.values() for points in seeds.values()))
    return {
        arm: {seed: {n: points[n] for n in sorted(shared)} for seed, points in seeds.items() if shared}
        for arm, seeds in curves.items()
    }


def _tokens_to_reach(target: float | None, arms: Arms, first_step: int, notes: list[str]) -> Curves:
    """Give each run one point, with the tokens that it had generated when it reached the accuracy.

    Steps that other runs lack count too, because more steps cannot lower this figure.
    """
    curves: Curves = {arm: {} for arm in arms}
    if target is None:
        return curves
    notes.append(f"The target is a validation accuracy of {target:g}. All of a run's steps count for it.")
    for arm, runs in arms.items():
        for run in runs:
            steps, tokens = range(first_step, run.last_step + 1), curve(run.metrics, GENERATED_TOKENS)
            if all(step in tokens for step in steps if step):
                spent = dict(zip(steps, accumulate(tokens.get(step, 0) for step in steps), strict=True))
                points = [(spent[n], x) for n, x in curve(run.metrics, ACCURACY).items() if n in steps]
                curves[arm][_seed_or_path(run)] = {run.last_step: _crossing(points, target)}
    return curves


def _crossing(points: Sequence[tuple[float, float]], level: float) -> float:
    """Return the x at which the line through the points first reaches the level, or NaN if it never does."""
    if points and points[0][1] >= level:
        return points[0][0]
    for (x, y), (next_x, next_y) in pairwise(points):
        if next_y >= level:
            return x + (next_x - x) * (level - y) / (next_y - y)
    return math.nan


def _seed_or_path(run: Run) -> Hashable:
    return str(run.path) if run.seed is None else run.seed


def _counted(measure: Measure, points: Curve) -> list[float]:
    """Return the values that make a run's figure. If it can decide a verdict, they must all be finite."""
    before = max(points) - measure.last_steps
    values = [value for step, value in points.items() if step > before]
    finite = list(filter(math.isfinite, values))
    return [] if measure.better and len(finite) < len(values) else finite


def _row(measure: Measure, curves: Curves) -> dict[str, Any]:
    counted = {
        arm: {seed: _counted(measure, points) for seed, points in seeds.items()}
        for arm, seeds in curves.items()
    }
    values = {
        arm: {seed: measure.reduce(numbers) for seed, numbers in seeds.items() if numbers}
        for arm, seeds in counted.items()
    }
    baseline, *others = values
    cells: dict[str, Any] = {}
    for arm in filter(values.get, values):
        cells[arm] = {"mean": fmean(values[arm].values()), "by_seed": values[arm]}
        if measure.heavy_tailed or measure.reduce is max:
            every = [value for numbers in counted[arm].values() for value in numbers]
            cells[arm] |= {"median": median(every), "max": max(every)}
    compared = (arm for arm in others if values[arm] and values[baseline])
    gaps = {arm: asdict(difference(values[arm], values[baseline], len(others))) for arm in compared}
    return {"label": measure.label, "arms": cells, "differences": gaps}


def make_bands(arms: Arms, patterns: Sequence[str], steps: range) -> dict[str, list[dict[str, float]]]:
    """Return, for each arm and step, the metric's mean and range over the seeds."""
    bands = {}
    for arm, seeds in _curves(arms, patterns, steps).items():
        by_step = defaultdict(list)
        for points in seeds.values():
            for step, value in points.items():
                if math.isfinite(value):
                    by_step[step].append(value)
        bands[arm] = [
            {"step": step, "mean": fmean(values), "low": min(values), "high": max(values)}
            for step, values in sorted(by_step.items())
        ]
    return bands


def comparable_curves(runs: Sequence[Run], pattern: str, steps: range) -> dict[Run, Curve]:
    """Return the metric of each run that logs it, with NaN where the run lacks a value that it should have.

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
