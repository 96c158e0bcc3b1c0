"""Log what the reward returned, keep the rows on which it failed out of training, and report those."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean

import torch
from torch import Tensor

from verl_ext.errors import UsageError
from verl_ext.integration.keys import trajectory_of
from verl_ext.rewards.guard import ERROR_KEY
from verl_ext.runs.folder import RunFolder

Failure = Mapping[str, object]


@dataclass
class ScoredRow:
    key: str
    group: str
    scores: Tensor
    """For each token of the response, as is the mask."""
    mask: Tensor
    error: str | None = None
    returned: Mapping[str, object] = field(default_factory=dict)
    tool_calls: int | None = None
    """None for a trajectory that had no tools."""
    tool_errors: Sequence[str] = ()


class Components:
    """The mean of each number that the reward returns, over the trajectories of a step that have it."""

    def __init__(self) -> None:
        self._by_trajectory: dict[str, Mapping[str, object]] = {}

    def add(self, rows: Sequence[ScoredRow]) -> None:
        """A trajectory's rows all have its one result."""
        self._by_trajectory |= {trajectory_of(row.key): row.returned for row in rows if not row.error}

    def end_step(self) -> dict[str, float]:
        numbers: dict[str, list[float]] = defaultdict(list)
        for name, value in (item for result in self._by_trajectory.values() for item in result.items()):
            if isinstance(value, Real) and math.isfinite(value):
                numbers[name].append(float(value))
        self._by_trajectory = {}
        return {f"reward/{name}/mean": fmean(values) for name, values in numbers.items()}


def set_failures_aside(rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Changes the rows that have an error, and returns metrics."""
    graded: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        graded[row.group] += [] if row.error else [float(row.scores.sum())]
    for row in (row for row in rows if row.error):
        # Our estimators skip a masked row. verl's do not, so it also gets the mean of its group.
        # A group with no grade at all has equal rewards already, and verl needs some token unmasked.
        others = graded[row.group]
        row.mask, row.scores = row.mask * (not others), torch.zeros(len(row.mask))
        row.scores[-1] = fmean(others or [0])
    return {
        "reward/failed_frac": fmean(bool(row.error) for row in rows),
        "reward/no_signal_frac": fmean(len(set(scores)) < 2 for scores in graded.values()),
    }


class RewardFailures:
    """Warns of them, and stops the run once they are most of a step or of a validation."""

    def __init__(self, folder: RunFolder, rows_in_a_step: int) -> None:
        self._folder, self._rows = folder, rows_in_a_step
        self._in_this_step: dict[str, Failure] = {}

    def add(self, by_key: Mapping[str, Failure], step: int) -> None:
        self._in_this_step |= by_key
        if 2 * len(self._in_this_step) > self._rows:
            self.end_step(step, self._rows)

    def end_step(self, step: int, rows: int) -> set[str]:
        """Returns the keys of the rows that failed."""
        failures, self._in_this_step = self._in_this_step, {}
        if failures:
            file = self._folder.save_for_inspection(f"reward_step_{step}", failures.values())
            first = next(iter(failures.values()))
            where = f"training responses in step {step}, first on {first['row']}: {first['error']}"
            self._report(len(failures), rows, f"{where}. All are in {file}")
        return set(failures)

    def in_validation(self, results: dict[str, list[object]], rows: int, step: int) -> dict[str, float]:
        """A response that could not be graded counts as wrong, as verl counts a failed rollout."""
        errors = results.pop(ERROR_KEY, [None] * rows)
        if failed := list(filter(None, errors)):
            where = f"validation responses in step {step}, first: {failed[0]}"
            self._report(len(failed), rows, f"{where}. All are in {self._folder.validation_file(step)}")
        if "score" in results:
            # A reward that is a bare number has none, so the failures would be its only values.
            pairs = zip(results["score"], results["reward"], strict=False)
            results["score"] = [reward if score is None else score for score, reward in pairs]
        accuracies = list(zip(errors, results.pop("acc", ()), strict=False))
        if any(acc is not None for error, acc in accuracies if not error):
            results["acc"] = [0.0 if error else acc for error, acc in accuracies]
        return {"val-aux/reward_failed_frac": len(failed) / max(rows, 1)}

    def _report(self, failed: int, rows: int, where: str) -> None:
        text = f"the reward failed on {failed} of {rows} {where}"
        if 2 * failed > rows:
            raise UsageError(f"{text}. Repair the reward, or change the data and RUN_DIR.")
        self._folder.warn(text)
