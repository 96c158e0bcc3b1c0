"""What a reward returned, in a form that can neither stop a run nor spoil another row."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from verl_ext.common.wording import one_line

_FLOAT32_LIMIT = 3e38
# verl keeps columns of its own under these names.
_TAKEN = ("reward", "input", "output")


class RewardFailed(Exception):
    pass


def checked(result: Any) -> float | dict[str, Any]:
    """A finite number, or a flat dict of plain values with one under "score"."""
    score = result.get("score") if isinstance(result, dict) else result
    try:
        number = math.nan if isinstance(score, str | bytes) else float(score)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < _FLOAT32_LIMIT:
        raise RewardFailed(
            f'it returned {one_line(repr(result), 80)}, not a finite number or {{"score": one}}'
        )
    if not isinstance(result, dict):
        return number
    flat = {f"own_{key}" if key in _TAKEN else key: value for key, value in _flat(result)}
    return flat | {"score": number}


def with_metric(result: float | dict[str, Any], metric: str) -> float | dict[str, Any]:
    """verl's group filter stops the run at a row with no number under its metric, and keeps one with NaN."""
    values = result if isinstance(result, dict) else {"acc": result}
    if metric == "reward" or isinstance(values.get(metric), Real):
        return result
    return {"score": result} | values | ({} if metric == "score" else {metric: math.nan})


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield _plain(f"{prefix}{key}"), _plain(value)


def _plain(value: Any) -> Any:
    """What both JSON and verl's queue can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return dict(_flat(value))
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, bool) or (type(value) is int and value.bit_length() < 64):
        return value
    return float(value) if isinstance(value, Real) else str(value).encode(errors="replace").decode()
