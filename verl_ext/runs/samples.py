"""The same validation prompts, answered at several steps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from verl_ext.runs.folder import RunFolder


@dataclass(frozen=True)
class Sample:
    prompt: str
    responses: list[tuple[str, float]]
    """Text and reward, for each step."""


def samples_at(folder: RunFolder, steps: Sequence[int], limit: int) -> list[Sample]:
    """The first prompts in the alphabet, not ones picked for their result."""
    by_step = [{row["input"]: row for row in folder.validation_samples(step)} for step in steps]
    prompts = sorted(set.intersection(*map(set, by_step)))[:limit] if by_step else []
    return [
        Sample(
            # The chat template's role names are still in the text.
            re.sub(r"(?s)^.*\buser\n|\bassistant\n.*$", "", prompt).strip(),
            [(rows[prompt]["output"], rows[prompt]["score"]) for rows in by_step],
        )
        for prompt in prompts
    ]
