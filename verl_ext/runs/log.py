"""JSON Lines as a run appends them, and a kill may cut them off."""

import json
import math
from collections.abc import Callable, Mapping
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple

from verl_ext.errors import UsageError

Metrics = dict[int, Mapping[str, Any]]
Keep = Callable[[dict[str, Any]], Mapping[str, Any]]


class Log(NamedTuple):
    records: list[tuple[int, Mapping[str, Any]]]
    """Each step's number and metrics, in the file's order."""
    torn: bool
    """Whether a last line was left out, because it is still being written or was cut off."""
    end: int
    """Where the next reading begins."""


class Damaged(UsageError):
    """A caller may know a better remedy."""

    def __init__(self, fault: str, remedy: str = "Repair or remove it.") -> None:
        super().__init__(f"{fault} {remedy}")
        self.fault = fault


def read_log(path: Path, start: int = 0, edited: bool = False, keep: Keep = dict) -> Log:
    """From the byte `start` on. In an `edited` file, a torn line may have been given a line end."""
    records = []
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(start)
        lines = TextIOWrapper(file, encoding, errors="replace", newline="\n")
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    record = json.loads(line)
                    records.append((int(record["step"]), keep(dict(record["data"]))))
            except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
                last = not any(map(str.strip, lines)) if edited else not line.endswith("\n")
                if isinstance(error, json.JSONDecodeError) and last and line[0] in "{\0":
                    return Log(records, True, file.tell() - len(line.encode()))
                form = '{"step": …, "data": {…}}, as verl\'s file logger writes'
                raise Damaged(f"{path}, line {number}: this is not {form}.") from None
        return Log(records, False, file.tell())


def log_line(step: int, data: Mapping[str, Any]) -> str:
    return json.dumps({"step": step, "data": {name: _plain(value) for name, value in data.items()}}) + "\n"


def _plain(value: Any) -> object:
    """JSON has no NaN or infinity, so they become null."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
