"""Grade a response by its final number."""

import re
from decimal import Decimal
from typing import Any

from verl_ext.errors import UsageError

# A minus is a sign only where it cannot be a subtraction or a range.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_MARKERS = ("####", "\\boxed{")


def final_number(text: str) -> Decimal | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number of all."""
    text = text.replace("$", "")
    for marker in _MARKERS:
        if marker in text and (marked := _NUMBER.search(text.rpartition(marker)[2])):
            return Decimal(marked[0].replace(",", ""))
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def numeric_reward(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """A reward function for verl. `answer_found` tells a wrong answer from none."""
    expected = final_number(str(ground_truth))
    if expected is None:
        raise UsageError(
            f"The answer {ground_truth!r} holds no number, and the default reward compares numbers. "
            "Name your own in reward.custom_reward_function.path and .name."
        )
    answer = final_number(solution_str)
    correct = float(answer == expected)
    return {"score": correct, "acc": correct, "answer_found": float(answer is not None)}
