"""A run's record of how each problem fared, with a file for each step. docs/problems.md has the format."""

import gzip
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from verl_ext.errors import UsageError
from verl_ext.runs.log import Damaged
from verl_ext.runs.migrations import PROBLEMS
from verl_ext.runs.rollouts import StepFiles

STATUSES = ("never solved", "forgotten", "learned", "mixed", "always solved")
# A trend is read from at least this many attempts at each end of a history, where it has them.
_ATTEMPTS_AT_AN_END = 8
# Beyond this many problems the writer forgets whose text it has written, which bounds its memory.
_MOST_REMEMBERED = 200_000


@dataclass
class Outcome:
    """How one group of responses fared."""

    problem: str
    attempts: int
    solved: int
    reward: float
    """The mean over the attempts."""
    signal: bool
    """Whether their rewards differ."""
    answers: Mapping[str, int] = field(default_factory=dict)
    """How often each answer was given, if no attempt was right."""
    prompt: str | None = None
    ground_truth: str | None = None


class ProblemRecord(StepFiles):
    def __init__(self, run: Path) -> None:
        super().__init__(run / "problems")
        self._described: set[str] = set()

    def write(self, step: int, outcomes: Sequence[Outcome]) -> None:
        if len(self._described) > _MOST_REMEMBERED:
            self._described.clear()
        lines = []
        for outcome in outcomes:
            omitted = ["prompt", "ground_truth"] if outcome.problem in self._described else []
            omitted += [] if outcome.answers else ["answers"]
            lines.append({name: value for name, value in vars(outcome).items() if name not in omitted})
            self._described.add(outcome.problem)
        self.write_lines(step, [{"format_version": PROBLEMS.version, "step": step}, *lines])

    def drop_after(self, step: int) -> None:
        super().drop_after(step)
        self._described.clear()

    def read(self) -> Iterator[tuple[int, Outcome]]:
        """Yield each group's step and outcome, oldest first."""
        for step in self.sizes():
            file = self.file(step)
            try:
                header, *lines = map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
                content = PROBLEMS.migrate(header | {"outcomes": lines}, file)
                outcomes = [Outcome(**line) for line in content["outcomes"]]
            except FileNotFoundError:
                # A live run has just gone back to an earlier step.
                return
            except UsageError:
                raise
            except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError, TypeError):
                raise Damaged(f"{file} is cut off, or is no record of problems.") from None
            yield from ((step, outcome) for outcome in outcomes)


def ground_truth(row: Mapping[str, Any]) -> Any:
    return (row.get("reward_model") or {}).get("ground_truth")


def problem_id(turns: Sequence[tuple[str, object]], truth: object) -> str:
    """Digest each turn's role and content, and the answer. All runs and evaluations agree on it."""
    return sha256(json.dumps([turns, str(truth)], default=str).encode()).hexdigest()[:16]


def turns_of(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the prompt of a row from verl's data set, with <image> back in the place of each picture."""

    def text(content: Any) -> str:
        if not isinstance(content, list):
            return str(content)
        parts = (part if isinstance(part, Mapping) else {"text": str(part)} for part in content)
        return "".join(part.get("text") or f"<{part.get('type')}>" for part in parts)

    # A user's own data set may give plain text.
    if isinstance(row["raw_prompt"], str):
        return [("user", row["raw_prompt"])]
    return [(message.get("role"), text(message.get("content"))) for message in row["raw_prompt"]]


def problem_rows(folder: Path) -> list[dict[str, Any]]:
    """Return a row for each problem that the run has attempted, in the order in which it met them."""
    rows: dict[str, dict[str, Any]] = {}
    answers: dict[str, Counter[str]] = {}
    for step, outcome in ProblemRecord(folder).read():
        blank = {"problem": outcome.problem, "prompt": "", "ground_truth": None, "mean_reward": 0.0}
        row = rows.setdefault(outcome.problem, blank | {"attempts": 0, "history": []})
        if outcome.prompt is not None:
            row["prompt"], row["ground_truth"] = outcome.prompt, outcome.ground_truth
        row["attempts"] += outcome.attempts
        row["mean_reward"] += (outcome.reward - row["mean_reward"]) * outcome.attempts / row["attempts"]
        history = row["history"]
        if not history or history[-1][0] != step:
            history.append([step, 0, 0])
        history[-1][1] += outcome.attempts
        history[-1][2] += outcome.solved
        if outcome.answers:
            answers.setdefault(outcome.problem, Counter()).update(outcome.answers)
    for problem, row in rows.items():
        row["pass_rate"], row["status"] = _pass_rate(row["history"]), _status(row["history"])
        votes = answers.pop(problem, None)
        common = votes.most_common(1)[0] if votes and not row["pass_rate"] else (None, 0)
        row["common_answer"], row["common_answer_count"] = common
    return list(rows.values())


def ranked(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort by status, then by how often the model gave one wrong answer, which hints at a wrong label."""
    return sorted(
        rows, key=lambda row: (STATUSES.index(row["status"]), -row["common_answer_count"], -row["attempts"])
    )


def _pass_rate(history: Sequence[Sequence[int]]) -> float:
    return sum(solved for _, _, solved in history) / sum(attempts for _, attempts, _ in history)


def _status(history: Sequence[Sequence[int]]) -> str:
    rate = _pass_rate(history)
    if rate in (0, 1):
        return "always solved" if rate else "never solved"
    steps = min(len(history) // 2, math.ceil(_ATTEMPTS_AT_AN_END / history[-1][1]))
    if not steps:
        return "mixed"
    last = _pass_rate(history[-steps:])
    # The second of these finds a problem that was first learned and then lost, or the other way round.
    earlier = _pass_rate(history[:steps]), _pass_rate(history[:-steps])
    if last - min(earlier) > 0.5:
        return "learned"
    return "forgotten" if max(earlier) - last > 0.5 else "mixed"
