"""Compare arms. The result is what the JSON report holds, and every other report is made from it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict
from statistics import fmean, median
from typing import Any

from verl_ext.common.wording import count
from verl_ext.errors import unknown_name
from verl_ext.runs.curves import ACCURACY, ENTROPY, GENERATION_KL, REWARD
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.health import findings
from verl_ext.runs.samples import first_and_last_sampled, samples_at
from verl_ext.studies.comparison.common_ground import (
    common_steps,
    comparable_curves,
    stopped_early,
    unfinished,
)
from verl_ext.studies.comparison.evaluations import compare_evaluations, find_evaluations
from verl_ext.studies.comparison.intervals import difference
from verl_ext.studies.comparison.loading import Run, load_runs
from verl_ext.studies.comparison.matching import describe_matching
from verl_ext.studies.comparison.measures import MEASURES, Measure
from verl_ext.studies.comparison.sweep import rank_arms
from verl_ext.studies.comparison.verdict import verdict

FORMAT_VERSION = 1
CURVES = {
    "validation accuracy": [ACCURACY],
    "training reward": [REWARD],
    "entropy": ENTROPY,
    "largest clamped ratio": ["actor/probs_ratio_clamped_max"],
    "response length": ["response_length/mean"],
    "generation KL": GENERATION_KL,
}
_SAMPLES = 3

Arms = dict[str, list[Run]]
Curves = dict[str, dict[Hashable, dict[int, float]]]


def compare_paths(arguments: Sequence[str], primary: str | None, baseline: str | None) -> dict[str, Any]:
    """Runs, or evaluations."""
    if evaluations := find_evaluations(arguments):
        return compare_evaluations(evaluations, primary, baseline)
    return compare(load_runs(arguments), primary, baseline)


def compare(runs: Sequence[Run], primary: str | None = None, baseline: str | None = None) -> dict[str, Any]:
    # A study's first arm is its baseline.
    places = {run.arm: run.settings.get("verl_ext.study.place", 0) for run in runs}
    order = sorted(places, key=places.__getitem__)
    runs = sorted(runs, key=lambda run: (order.index(run.arm), run.seed or 0))
    left_out = stopped_early(runs)
    notes = [f"{run.name}: {note}." for run in runs for note in run.notes]
    notes += [f"{run.name} stopped at step {run.last_step}, and is left out." for run in left_out]
    used = [run for run in runs if run not in left_out]
    arms = _arms(used, baseline)
    steps = common_steps(used, notes)
    rows = _rows(arms, steps, notes)
    primary = _primary(used, primary, rows, notes)
    matching = describe_matching(arms)
    first, *others = arms

    caveats = []
    if matching["unmatched"] or matching["seeds_with_different_first_rollouts"]:
        caveats.append("The arms are not known to be matched.")
    cells = rows.get(primary, {}).get("arms", {})
    incomplete = _incomplete_arms(runs, cells)
    health = [
        {"arm": run.arm, "seed": run.seed, **asdict(finding)}
        for run in runs
        for finding in findings(run.metrics, run.settings)
    ]
    complete = {arm: cell for arm, cell in cells.items() if arm not in incomplete}
    ranking = rank_arms(runs, left_out, MEASURES[primary], complete, health)
    return {
        "format_version": FORMAT_VERSION,
        "baseline": first,
        "arms": {arm: [run.seed for run in members] for arm, members in arms.items()},
        "last_step": steps.stop - 1,
        **matching,
        "primary": primary,
        "verdicts": [
            verdict(MEASURES[primary], rows.get(primary), arm, list(arms), caveats, incomplete)
            for arm in others
        ],
        "rows": rows,
        "curves": {title: _bands(_curves(arms, patterns, steps)) for title, patterns in CURVES.items()},
        "health": health,
        "samples": list(_samples(arms, steps)),
        "notes": notes,
    } | ({"ranking": ranking} if ranking else {})


def _incomplete_arms(runs: Sequence[Run], cells: dict[str, Any]) -> dict[str, str]:
    """The arms that must not win, each with the reason: the results that they lack may be their worst."""
    short = unfinished(runs)
    reasons = {}
    for arm, cell in cells.items():
        stopped = sum(run.arm == arm for run in short)
        lacking = sum(run.arm == arm for run in runs) - len(cell["by_seed"])
        # While no run has finished, all are cut at the same step and none has lost anything.
        if stopped and (lacking or len(short) < len(runs)):
            reasons[arm] = f"{count(stopped, 'run')} of {arm} stopped early."
        elif lacking:
            reasons[arm] = f"The metric is missing or not finite in {count(lacking, 'run')} of {arm}."
    return reasons


def _rows(arms: Arms, steps: range, notes: list[str]) -> dict[str, Any]:
    rows, absent = {}, []
    for key, measure in MEASURES.items():
        curves = _curves(arms, measure.patterns, steps)
        last = max((max(points) for seeds in curves.values() for points in seeds.values()), default=0)
        # What was measured before training says nothing about it.
        row = _row(measure, curves)
        if not last or not row["arms"]:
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


def _arms(runs: list[Run], baseline: str | None) -> Arms:
    names = list(dict.fromkeys(run.arm for run in runs))
    if baseline is not None and baseline not in names:
        raise unknown_name("--baseline", baseline, names)
    names.sort(key=lambda name: name != baseline)
    return {name: [run for run in runs if run.arm == name] for name in names}


def _curves(arms: Arms, patterns: Sequence[str], steps: range) -> Curves:
    """By arm and seed. All runs take the same name of a metric: its others may not mean quite the same."""

    def under(pattern: str) -> Curves:
        found = comparable_curves([run for members in arms.values() for run in members], pattern, steps)
        return {
            arm: {
                str(run.path) if run.seed is None else run.seed: found[run] for run in members if run in found
            }
            for arm, members in arms.items()
        }

    curves = max(map(under, patterns), key=lambda curves: sum(map(len, curves.values())))
    if ACCURACY not in patterns or not any(curves.values()):
        return curves
    shared = set.intersection(*(set(points) for seeds in curves.values() for points in seeds.values()))
    return {
        arm: {seed: {n: points[n] for n in sorted(shared)} for seed, points in seeds.items() if shared}
        for arm, seeds in curves.items()
    }


def _counted(measure: Measure, points: dict[int, float]) -> list[float]:
    """The values that make a run's figure. A figure that can win has none unless all are finite."""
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
    rivals = (arm for arm in others if values[arm] and values[baseline])
    gaps = {arm: asdict(difference(values[arm], values[baseline], len(others))) for arm in rivals}
    return {"label": measure.label, "arms": cells, "differences": gaps}


def _primary(runs: list[Run], asked: str | None, rows: dict[str, Any], notes: list[str]) -> str:
    named = sorted({run.settings.get("verl_ext.study.primary") for run in runs} - {None}, key=str)
    usual = [key for key in ("final_accuracy", "last_10_reward") if key in rows]
    primary = asked or str(next(iter([*named, *usual]), "final_accuracy"))
    if primary not in MEASURES:
        raise unknown_name("--primary", primary, MEASURES)
    if named and named != [primary]:
        notes.append(
            f"The runs were started with {' and '.join(map(str, named))} as the primary metric. "
            f"A verdict on {primary}, chosen after the fact, overstates the evidence."
        )
    return primary


def _bands(curves: Curves) -> dict[str, list[dict[str, float]]]:
    """For each arm and step, the mean and the range over its seeds."""
    bands = {}
    for arm, seeds in curves.items():
        by_step = defaultdict(list)
        for points in seeds.values():
            for step, value in points.items():
                if math.isfinite(value):
                    by_step[step].append(value)
        bands[arm] = [
            {"step": s, "mean": fmean(v), "low": min(v), "high": max(v)} for s, v in sorted(by_step.items())
        ]
    return bands


def _samples(arms: Arms, within: range) -> Iterator[dict[str, Any]]:
    for arm, (run, *_) in arms.items():
        folder = RunFolder(run.path)
        steps = first_and_last_sampled(folder, (step for step in run.metrics if step in within))
        for sample in samples_at(folder, steps, _SAMPLES):
            responses = [
                {"step": step, "text": text, "reward": reward}
                for step, (text, reward) in zip(steps, sample.responses, strict=True)
            ]
            yield {"arm": arm, "seed": run.seed, "prompt": sample.prompt, "responses": responses}
