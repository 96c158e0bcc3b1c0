"""JSON Lines as a run appends them, and a kill may cut them off."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from verl_ext.errors import UsageError

Metrics = dict[int, dict[str, Any]]


class Log(NamedTuple):
    records: list[tuple[int, dict[str, Any]]]
    """Each step's number and metrics, in the file's order."""
    torn: bool
    """Whether a last line was left out, because it is still being written or was cut off."""
    end: int
    """Where the next reading begins."""


def read_log(path: Path, start: int = 0, edited: bool = False) -> Log:
    """From the byte `start` on. In an `edited` file, a torn line may have been given a line end."""
    with path.open("rb") as file:
        file.seek(start)
        content = file.read()
    text = content.decode(json.detect_encoding(content), errors="replace")
    lines, records = (text.rstrip() if edited else text).split("\n"), []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                record = json.loads(line)
                records.append((int(record["step"]), dict(record["data"])))
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
            if isinstance(error, json.JSONDecodeError) and number == len(lines) and line[0] in "{\0":
                return Log(records, True, start + content.rfind(b"\n") + 1)
            raise UsageError(
                f'{path}, line {number}: this is not {{"step": …, "data": {{…}}}}, '
                "as verl's file logger writes. Repair or remove it."
            ) from None
    return Log(records, False, start + len(content))


def log_line(step: int, data: Mapping[str, Any]) -> str:
    return json.dumps({"step": step, "data": {name: _plain(value) for name, value in data.items()}}) + "\n"


def _plain(value: Any) -> object:
    """JSON has no NaN or infinity, so they become null."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
