"""The response's final number equals the answer."""

import re
from fractions import Fraction

from verl_ext.data.numbers import (
    count_numbers,
    first_number,
    is_number,
    last_number,
    same_number,
    without_scale,
)
from verl_ext.errors import UsageError
from verl_ext.rewards.answers import first_sentence, marked_answers, statement
from verl_ext.rewards.graders import grade, grader

# A marker with words after it is a Markdown heading, or the start of the working.
_OPENS_WITH_NUMBER = re.compile(r"(?:about |approximately |[a-z] ?= ?)?(?:[^\w]|\\[dt]?frac){0,8}[\d¼-¾]")
_LATEX_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}|\^\{?\\circ\}?|\\ ")


@grader("numeric", quick=True)
def numeric_reward(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    expected = final_number(str(ground_truth))
    if expected is None:
        raise UsageError(
            f"The answer {ground_truth!r} holds no number, and the default reward compares numbers. "
            "Set REWARD to exact, math or FILE.py:FUNCTION."
        )
    answer = final_number(solution_str)
    return grade(answer is not None and same_number(answer, expected), answer is not None)


def final_number(response: str) -> Fraction | None:
    """The number that it marks as its answer, or else its last. An expression earns nothing for one in it."""
    text, tagged = statement(response)
    for marker, marked in marked_answers(text):
        if marker == "boxed" and any(map(str.isdigit, marked)):
            value = " ".join(_LATEX_WORDS.sub(r" \1", marked).rpartition("=")[2].split())
            value = value[1:-1].strip() if value.startswith("(") and value.endswith(")") else value
            return first_number(value) if is_number(without_scale(value)) else None
        if _OPENS_WITH_NUMBER.match(marked) and not _is_listed(marked, text):
            # After an equation, the result. The rest of the line may offer another.
            start = first_sentence(marked).rfind("=") + 1
            if count_numbers(first_sentence(marked)[start:]):
                return first_number(marked[start:])
    result = _LATEX_WORDS.sub(r" \1", text.rpartition("=")[2] if tagged else text)
    return None if tagged and count_numbers(result) > 1 else last_number(result)


def _is_listed(marked: str, text: str) -> bool:
    """Whether "1. Add them" opens a list or a heading, with more lines to come."""
    return bool(re.match(r"\d+[.):] +[^\W\d]", marked)) and "\n" in text.rstrip()[text.rfind(marked) :]
