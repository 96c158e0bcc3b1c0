"""From an answer as it is published to the one that is graded."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from verl_ext.data.boxes import last_box
from verl_ext.data.cells import as_text
from verl_ext.data.numbers import is_number

_AFTER_HASHES = re.compile(r"(?:^|\s)####[ \t]*([^\n#]+)$")
_IN_WORDS = re.compile(r"\S\s+The (?:final )?answer is:? *([^\n]{1,80}?)\.?$")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
# NumPy prints a list without commas.
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)+\]")
_UNIT = re.compile(r"(.{1,60}?) ?\( ?[^\W\d](?:[^\W\d]|[ .'’/-])*[²³]?\)")


def answer_of(value: Any) -> Any:
    """Return a cell's answer as text, or as the list or mapping that it is.

    The cell may hold it as verl's `reward_model` does, or under SQuAD's `text`.
    """
    if isinstance(value, Mapping):
        value = value.get("ground_truth", value.get("text", value))
    if isinstance(value, Mapping | list):
        return value or ""
    return as_text(value)


def answer_text(value: Any) -> str:
    """Return the one text that a cell holds, and refuse a cell with several."""
    return as_text(answer_of(value))


def accepted_answers(truth: Any) -> list[str]:
    """Return the texts in a list of accepted answers, or in its printed form. Any other truth is one."""
    if isinstance(truth, str) and _LIST_OF_TEXTS.fullmatch(truth):
        items = [re.sub(r"""\\([\\'"])""", r"\1", item[1:-1]) for item in _QUOTED.findall(truth)]
        if "\\u" in truth:
            with suppress(ValueError):
                items = json.loads(truth)
        truth = items
    if isinstance(truth, list) and (len(truth) == 1 or all(isinstance(item, str) for item in truth)):
        return [str(item) for item in truth if item != ""] or [""]
    return [str(truth)]


def after_hashes(answer: str) -> tuple[str, str | None]:
    """The answer, and how it was found if it is not the whole text."""
    if worked := _AFTER_HASHES.search(answer):
        return worked[1].strip(), "the answer is what follows ####"
    return answer, None


def final_answer(answer: str) -> tuple[str, str | None]:
    """The same for any way in which a set wraps its answers."""
    if answer.isdecimal():
        return answer, None
    if (found := after_hashes(answer))[1]:
        return found
    if box := last_box(answer):
        return box[1], "the answer is what the last box holds"
    if words := _IN_WORDS.search(answer[-200:]):
        return words[1], "the answer is what follows 'The answer is'"
    listed = accepted_answers(answer)
    if len(listed) == 1 and listed != [answer]:
        return listed[0], "the answer is its list's one item"
    if (unit := _UNIT.fullmatch(answer)) and is_number(unit[1]):
        return unit[1], "the answer is the number before its unit"
    return answer, None
