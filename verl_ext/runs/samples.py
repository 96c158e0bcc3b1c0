"""The same validation prompts, answered at several steps."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_ext.runs.folder import RunFolder


@dataclass(frozen=True)
class Sample:
    prompt: str
    responses: list[tuple[str, float]]
    """Text and reward, for each step."""


def validation_rows(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    """As many as can be read: they only illustrate a run, and a kill may have cut them off."""
    rows = []
    with suppress(OSError, ValueError):
        for line in filter(None, folder.validation_file(step).read_bytes().splitlines()):
            match row := json.loads(line):
                case {"input": str(), "output": str(), "score": int() | float()}:
                    rows.append(row)
    return rows


def first_and_last_sampled(folder: RunFolder, steps: Iterable[int]) -> list[int]:
    sampled = [step for step in steps if folder.validation_file(step).is_file()]
    return sorted({*sampled[:1], *sampled[-1:]})


def samples_at(folder: RunFolder, steps: Sequence[int], limit: int) -> list[Sample]:
    """The first prompts in the alphabet, not ones picked for their result."""
    by_step = [{row["input"]: row for row in validation_rows(folder, step)} for step in steps]
    prompts = sorted(set.intersection(*map(set, by_step)))[:limit] if by_step else []
    return [
        Sample(
            # The chat template's role names are still in the text.
            re.sub(r"(?s)^.*\buser\n|\bassistant\n.*$", "", prompt).strip(),
            [(rows[prompt]["output"], rows[prompt]["score"]) for rows in by_step],
        )
        for prompt in prompts
    ]
