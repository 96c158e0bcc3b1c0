"""The built-in rewards, with verl's signature. `answer_found` tells a wrong answer from none."""

import re
import threading
import unicodedata
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from verl_ext.data.numbers import is_number, numbers_in
from verl_ext.errors import UsageError

GRADERS = {"numeric": "numeric_reward", "exact": "exact_reward", "math": "math_reward"}

_HASHES = re.compile(r"####(?!#)\s*([^\n]*)")
_IN_WORDS = re.compile(r"(?:^[ \t*]*A\**:|(?i:\banswer(?:\s+is\b\**:?|\**:)))[\s*]*([^\n]*)", re.MULTILINE)
# A marker with words after it is a Markdown heading, or the start of the working.
_OPENS_WITH_NUMBER = re.compile(r"(?:about |approximately |[a-z] ?= ?)?(?:[^\w]|\\[dt]?frac){0,8}[\d¼-¾]")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|, | \(| because | since ")
_LATEX_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}|\^\{?\\circ\}?|\\ ")
_DECORATION = " \t\n*`\"'“”‘’.!"


def final_number(text: str) -> Fraction | None:
    """The number that the text marks as its answer, or else its last."""
    for marker, marked in _marked_answers(text):
        if marker == "boxed" and any(map(str.isdigit, marked)):
            # An expression earns nothing for a number in it.
            value = " ".join(_LATEX_WORDS.sub(r" \1", marked).rpartition("=")[2].split())
            return numbers_in(value)[0] if is_number(value) else None
        if (
            _OPENS_WITH_NUMBER.match(marked)
            and not _is_listed(marked, text)
            and (numbers := numbers_in(_first_sentence(marked).rpartition("=")[2]))
        ):
            return numbers[0]
    return next(reversed(numbers_in(text)), None)


def numeric_reward(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    expected = final_number(str(ground_truth))
    if expected is None:
        raise UsageError(
            f"The answer {ground_truth!r} holds no number, and the default reward compares numbers. "
            "Set REWARD to exact, math or FILE.py:FUNCTION."
        )
    answer = final_number(solution_str)
    return _result(answer == expected, answer is not None)


def exact_reward(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """The marked answer, or the whole response, equals the truth but for case, spacing and a full stop."""
    marked = [answer for _, answer in _marked_answers(solution_str)]
    answers = list(map(_bare, (solution_str, *marked[:1], *map(_first_sentence, marked[:1]))))
    return _result(_bare(str(ground_truth)) in filter(None, answers), any(answers))


def math_reward(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """Symbolic equality, by math-verify."""
    try:
        from math_verify import parse, verify
    except ImportError:
        raise UsageError(
            "REWARD=math needs math-verify. In verl_ext's checkout, run pip install '.[math]'."
        ) from None
    # Its time-outs are signals, which only a main thread may set. A launcher's reward runs in one.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    truth = str(ground_truth)
    expected = parse(
        truth if "\\boxed" in truth else f"\\boxed{{{truth.strip('$')}}}", parsing_timeout=seconds
    )
    if not expected:
        raise UsageError(f"The answer {ground_truth!r} cannot be read as mathematics. Write it in LaTeX.")
    answer = parse(solution_str, parsing_timeout=seconds)
    return _result(verify(expected, answer, timeout_seconds=seconds), bool(answer))


def _result(correct: bool, found: bool) -> dict[str, float]:
    return {"score": float(correct), "acc": float(correct), "answer_found": float(found)}


def _marked_answers(text: str) -> Iterator[tuple[str, str]]:
    """What follows the last marker of each kind: the later of `####` and a box first, and words last."""
    box = text.rfind("\\boxed{")
    hashes = deque(_HASHES.finditer(text), maxlen=1)
    if hashes and hashes[0].start() > box:
        yield "hashes", hashes[0][1]
    if box >= 0:
        yield "boxed", _up_to_closing_brace(text[box:].removeprefix("\\boxed{"))
    for match in deque(_IN_WORDS.finditer(text), maxlen=1):
        # A response may correct itself within the line.
        yield next(_marked_answers(match[1][-200:]), ("words", match[1]))


def _is_listed(marked: str, text: str) -> bool:
    """Whether "1. Add them" opens a list or a heading, with more lines to come."""
    return bool(re.match(r"\d+[.):] +[^\W\d]", marked)) and "\n" in text.rstrip()[text.rfind(marked) :]


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return text


def _bare(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = re.sub(r"^\\text\{(.*)\}$", r"\1", words)
    # A point in front belongs to the answer, as in .5
    return words.rstrip(_DECORATION).lstrip(_DECORATION.replace(".", "")) or words
