"""Turn graded responses into the lines of samples.jsonl."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import Any, NamedTuple

from verl_ext.errors import UsageError
from verl_ext.evaluation.folder import Sample
from verl_ext.rewards.guard import Guard, score_parts
from verl_ext.rewards.result import CALL_KEY, ERROR_KEY, OUTAGE_KEY
from verl_ext.rewards.votes import graded_vote
from verl_ext.runs.problems import ground_truth

# This column holds each row's index, file and digest.
PROBLEM = "verl_ext_problem"


class Response(NamedTuple):
    text: str
    score: float
    returned: Mapping[str, Any]
    tokens: int = 0
    truncated: bool = False
    answer: str | None = None


_LOST = Response("", 0.0, {ERROR_KEY: "the rollout failed"})


def samples_of(
    rows: Sequence[Mapping[str, Any]], uids: Sequence[str], samples: int, responses: Mapping[str, Response]
) -> list[Sample]:
    """The keys of `responses` are verl's uid and the sample's number. A failure counts as wrong."""
    lines = [
        _sample(row, number, responses.get(f"{uid}_{number}", _LOST))
        for row, uid in zip(rows, uids, strict=True)
        for number in range(samples)
    ]
    errors = [line["error"] for line in lines if "error" in line]
    # One problem that always fails must not keep the rest from their report.
    if 2 * len(errors) > len(lines) and len(errors) > samples:
        raise UsageError(f"{len(errors)} of {len(lines)} samples have no grade, first: {errors[0]}.")
    return lines


def graded_again(
    problems: Mapping[int, list[Sample]], arguments: Mapping[str, Any] | None
) -> dict[int, list[Sample]]:
    """Call the reward again for each sample on which it failed. `arguments` are those of `guarded_reward`.

    A problem with a failure that has no saved call, such as a lost rollout, is left out to be sampled again.
    """
    kept = {
        index: samples
        for index, samples in problems.items()
        if all(arguments and CALL_KEY in sample for sample in samples if "error" in sample)
    }
    failed = [sample for samples in kept.values() for sample in samples if "error" in sample]
    settings = {key: value for key, value in (arguments or {}).items() if key != "verl_ext_filtered_by"}
    guard = settings.pop("verl_ext_guard", None)

    async def grade(sample: Sample) -> None:
        call = json.loads(sample.pop(CALL_KEY))
        result = await score_parts(guard_of, guard, **call | settings)
        returned = result if isinstance(result, dict) else {"score": result, "acc": result}
        # The old score is 0, or the length penalty that verl's reward manager added to it.
        response = Response(call["solution_str"], sample["score"] + returned["score"], returned)
        del sample["error"]
        sample |= _grade(response, call["ground_truth"], call["extra_info"])

    async def grade_all() -> None:
        await asyncio.gather(*map(grade, failed))

    if failed:
        with ExitStack() as guards:
            guard_of = cache(lambda **given: guards.enter_context(closing(Guard(**given))))
            asyncio.run(grade_all())
    return kept


def _sample(row: Mapping[str, Any], number: int, response: Response) -> Sample:
    truth = ground_truth(row)
    return {
        "index": row[PROBLEM]["index"],
        "sample": number,
        "response": response.text,
        "tokens": response.tokens,
        "truncated": bool(response.truncated),
        "file": row[PROBLEM]["file"],
        "problem": row[PROBLEM]["digest"],
        "prompt": row["raw_prompt"][-1]["content"],
        "answer": truth,
    } | _grade(response, truth, row["extra_info"])


def _grade(response: Response, truth: object, extra_info: Mapping[str, Any]) -> Sample:
    """Return the fields of a sample that depend on the reward."""
    returned = {key: x for key, x in response.returned.items() if key not in ("score", "reward", OUTAGE_KEY)}
    accuracy = returned.pop("acc", None)
    if error := returned.pop(ERROR_KEY, None):
        call = {CALL_KEY: returned.pop(CALL_KEY)} if CALL_KEY in returned else {}
        return {
            "score": response.score,
            "acc": 0.0,
            "vote": None,
            "returned": returned,
            "error": error,
            **call,
        }
    answer = response.text if response.answer is None else response.answer
    return {
        "score": response.score,
        "acc": float(accuracy) if isinstance(accuracy, int | float) else response.score,
        "vote": graded_vote(answer, returned, truth, extra_info),
        "returned": returned,
    }
