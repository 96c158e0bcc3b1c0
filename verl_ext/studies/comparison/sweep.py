"""The arms of a grid, in the order of the primary metric."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import comb
from typing import Any

from verl_ext.runs.health import COLLAPSES
from verl_ext.studies.comparison.intervals import difference
from verl_ext.studies.comparison.loading import Run
from verl_ext.studies.comparison.measures import Measure


def rank_arms(
    runs: Sequence[Run],
    stopped: Sequence[Run],
    measure: Measure,
    cells: Mapping[str, Any],
    health: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """Empty unless all runs are of a grid. `cells` has the primary metric of each complete arm."""
    grid = {run.arm: run.settings.get("verl_ext.study.grid") for run in runs}
    if not all(grid.values()):
        return []
    ranked = sorted(cells, key=lambda arm: -(measure.better or 1) * cells[arm]["mean"])
    collapsed = {(found["arm"], found["seed"]) for found in health if found["kind"] in COLLAPSES}

    def behind(arm: str) -> dict[str, Any] | None:
        if arm not in ranked[1:]:
            return None
        # The best is known only afterwards, so any two arms might have been held against each other.
        gap = difference(cells[arm]["by_seed"], cells[ranked[0]]["by_seed"], comb(len(ranked), 2))
        return asdict(gap) | {"shown": bool(gap.sign)}

    return [
        {
            "arm": arm,
            "rank": 1 + [cells[other]["mean"] for other in ranked].index(cells[arm]["mean"])
            if arm in cells
            else None,
            "settings": dict(text.split("=", 1) for text in grid[arm] or ()),
            "mean": cells[arm]["mean"] if arm in cells else None,
            "by_seed": cells[arm]["by_seed"] if arm in cells else {},
            "against_best": behind(arm),
            "runs": sum(run.arm == arm for run in runs),
            "collapsed": sum(name == arm for name, _ in collapsed),
            "stopped": sum(run.arm == arm for run in stopped),
        }
        for arm in (*ranked, *(arm for arm in grid if arm not in cells))
    ]
