"""What rewards returned beside their scores, as columns that verl can average and save."""

import math
from collections.abc import Mapping, Sequence

from verl_ext.integration.orders import NO_VOTE

Columns = Mapping[str, Sequence[object]]


def for_metrics(results: Columns) -> dict[str, list[object]]:
    """verl averages all that is not text, and gives up a prompt's vote if one response has no `pred`."""
    columns: dict[str, list[object]] = {key: list(map(_number, values)) for key, values in results.items()}
    if None in columns.get("pred", ()):
        columns["pred"] = [NO_VOTE if vote is None else str(vote) for vote in results["pred"]]
    return columns


def for_saving(results: Columns) -> dict[str, list[object]]:
    """JSON has no NaN. `score` replaces verl's own, and has gaps where a reward was a bare number."""
    return {
        key: [_number(value) if isinstance(value, float) else value for value in values]
        for key, values in results.items()
        if key != "score" or None not in values
    }


def _number(value: object) -> float | None:
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        value = sum(value) / len(value)
    value = value.item() if hasattr(value, "item") else value
    return value if isinstance(value, int | float) and math.isfinite(value) else None
