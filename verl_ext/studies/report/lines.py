"""What a comparison's plots show. The page and the PNG draw the same lines."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, groupby
from statistics import fmean
from typing import Any

from verl_ext.studies.comparison.measures import MEASURES
from verl_ext.studies.comparison.seeds import COLLAPSED, EVENT_OF_FINDING, ROLLED_BACK
from verl_ext.studies.comparison.verdict import best_first

# These are Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# Dashes keep arms visible where they coincide.
_DASHES = ("solid", "dashed", "dotted")
MOST_ARMS = len(_COLOURS)
SYMBOLS = {COLLAPSED: "✕", ROLLED_BACK: "◆"}
_MOST_POINTS = 200
_UNITS_OF_TIME = {"hours": 3600, "minutes": 60}

Result = Mapping[str, Any]
# A point has its place on each axis, and then its value.
Point = list[float]


def styles(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return a colour and dashes for each name."""
    return dict(zip(names, zip(cycle(_COLOURS), cycle(_DASHES)), strict=False))


def arms_best_first(result: Result) -> list[str]:
    cells = result["rows"].get(result["primary"], {}).get("arms", {})
    ranked = [entry["arm"] for entry in result.get("ranking", ())]
    ranked = ranked or best_first(cells, MEASURES[result["primary"]])
    return list(dict.fromkeys([*ranked, *(run["arm"] for run in result["runs"])]))


def plot_data(result: Result) -> dict[str, Any]:
    """Return the axes' labels, the arms' styles, and each panel's lines. Of many arms, the best lead."""
    runs = [run for run in result["runs"] if any(run["steps"])]
    arms = list(dict.fromkeys([*result["arms"], *(run["arm"] for run in result["runs"])]))
    longest = max(run["totals"].get("seconds", [0])[-1] for run in runs)
    unit = next((name for name, seconds in _UNITS_OF_TIME.items() if longest > 2 * seconds), "seconds")
    labels = {"tokens": "tokens generated", "seconds": f"{unit} of training"}
    axes = {axis: label for axis, label in labels.items() if all(axis in run["totals"] for run in runs)}
    sizes = {"tokens": 1, "seconds": _UNITS_OF_TIME.get(unit, 1)}
    places = {
        number: {
            step: [step, *(run["totals"][axis][n] / sizes[axis] for axis in axes)]
            for n, step in enumerate(run["steps"])
        }
        for number, run in enumerate(result["runs"])
        if any(run["steps"])
    }
    window = math.ceil(max(run["steps"][-1] for run in runs) / _MOST_POINTS)
    panels = {title: _lines(result, title, places, window) for title in result["curves"]}
    return {
        "axes": {"step": "step"} | axes,
        "styles": styles(arms if len(arms) <= MOST_ARMS else arms_best_first(result)),
        "window": window,
        # A divergence that is 0 throughout is left out.
        "panels": {
            title: lines
            for title, lines in panels.items()
            if any(point[-1] or "KL" not in title for line in lines for point in line["points"])
        },
    }


def _lines(
    result: Result, title: str, places: Mapping[int, Mapping[int, Point]], window: int
) -> list[dict[str, Any]]:
    """Return a line for each run, and then one for each arm's mean, whose `run` is None."""
    lines = []
    for number, by_step in places.items():
        run = result["runs"][number]
        values = zip(run["steps"], run["curves"].get(title, ()), strict=False)
        if points := _averaged([[*by_step[step], y] for step, y in values if y is not None], window):
            marks = [
                [next((p for p in points if p[0] >= finding["step"]), points[-1]), SYMBOLS[event]]
                for finding in result["health"]
                if finding["run"] == number and (event := EVENT_OF_FINDING.get(finding["kind"]))
            ]
            lines.append({"arm": run["arm"], "run": number, "points": points, "marks": marks})
    for arm, bands in result["curves"][title].items():
        own = [places[n] for n in places if result["runs"][n]["arm"] == arm and result["runs"][n]["counted"]]
        points = []
        for band in bands:
            reached = [by_step[band["step"]] for by_step in own if band["step"] in by_step]
            if reached:
                points.append([*map(fmean, zip(*reached, strict=True)), band["mean"]])
        lines.append({"arm": arm, "run": None, "points": _averaged(points, window), "marks": []})
    return lines


def _averaged(points: Sequence[Point], window: int) -> list[Point]:
    """Keep the last point of each window of steps, with the window's mean value."""
    windows = (list(group) for _, group in groupby(points, lambda point: math.ceil(point[0] / window)))
    return [[float(f"{x:.6g}") for x in (*one[-1][:-1], fmean(p[-1] for p in one))] for one in windows]
