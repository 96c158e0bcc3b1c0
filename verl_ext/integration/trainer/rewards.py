"""Put the reward behind the guard, log what it returned, and score and report the rows on which it failed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from verl_ext.errors import UsageError
from verl_ext.integration.config.facts import guard_arguments
from verl_ext.integration.keys import trajectory_of
from verl_ext.rewards import guard
from verl_ext.rewards.result import CALL_KEY, ERROR_KEY, OUTAGE_KEY, components
from verl_ext.runs.folder import RunFolder

Failure = Mapping[str, object]


def install_guard(config: DictConfig) -> None:
    """Make verl call the guard in place of the reward function."""
    arguments = guard_arguments(config)
    if arguments is None:
        return
    function, manager = config.reward.custom_reward_function, config.reward.reward_manager
    function.path, function.name = f"pkg://{guard.__name__}", "guarded_reward"
    OmegaConf.update(function, "reward_kwargs", arguments, force_add=True)
    # `remote` refuses an async function. It is `naive` with processes, and the guard has its own.
    if (manager.source, manager.name) == ("register", "remote"):
        manager.name = "naive"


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

    @property
    def in_outage(self) -> bool:
        return bool(self.returned.get(OUTAGE_KEY))


class Components:
    """The mean of each number that the reward returns, over the trajectories of a step that have it."""

    def __init__(self) -> None:
        self._by_trajectory: dict[str, Mapping[str, object]] = {}

    def add(self, rows: Sequence[ScoredRow]) -> None:
        """A trajectory's rows all have its one result."""
        self._by_trajectory |= {trajectory_of(row.key): row.returned for row in rows}

    def end_step(self) -> dict[str, float]:
        columns, self._by_trajectory = components(list(self._by_trajectory.values())), {}
        numbers = {name: list(filter(math.isfinite, values)) for name, values in columns.items()}
        return {f"reward/{name}/mean": fmean(values) for name, values in numbers.items() if values}


def score_failures(rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Give rows that broke the reward the lowest score, mask those of an outage, and return metrics."""
    # A failed row comes with 0, less any length penalty.
    lowest = min((float(row.scores.sum()) for row in rows if not row.error), default=0.0)
    scored: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        if row.error and not row.in_outage:
            score, row.scores = min(float(row.scores.sum()), lowest), torch.zeros(len(row.mask))
            row.scores[-1] = score
        scored[row.group] += [] if row.in_outage else [float(row.scores.sum())]
    for row in rows:
        # verl needs some unmasked token in each update, so a group without any score keeps its tokens.
        if row.in_outage and scored[row.group]:
            row.mask = torch.zeros_like(row.mask)
    return {
        "reward/failed_frac": fmean(bool(row.error) for row in rows),
        "reward/no_signal_frac": fmean(len(set(scores)) < 2 for scores in scored.values()),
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
        """Return the keys of the rows that have no score, because they met an outage."""
        failures, self._in_this_step = self._in_this_step, {}
        if failures:
            file = self._folder.save_for_inspection(f"reward_step_{step}", failures.values())
            first = next(iter(failures.values()))
            where = f"training responses in step {step}, first on {first['row']}: {first['error']}"
            self._report(len(failures), rows, f"{where}. All are in {file}")
        return {key for key, failure in failures.items() if failure["outage"]}

    def in_validation(self, results: dict[str, list[object]], rows: int, step: int) -> dict[str, float]:
        """A response that could not be graded counts as wrong, as verl counts a failed rollout."""
        errors = results.pop(ERROR_KEY, [None] * rows)
        for key in (CALL_KEY, OUTAGE_KEY):
            results.pop(key, None)
        if failed := list(filter(None, errors)):
            where = f"validation responses in step {step}, first: {failed[0]}"
            self._report(len(failed), rows, f"{where}. All are in {self._folder.validation_file(step)}")
            for key in results.keys() & {"reward", "score"}:
                lowest = min(float(score) for score in results[key] if isinstance(score, Real))
                results[key] = [lowest if error else x for error, x in zip(errors, results[key], strict=True)]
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
