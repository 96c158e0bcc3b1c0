"""Answers in a file with semicolons, which spreadsheets write where the comma is the decimal sign."""

import re
from collections.abc import Sequence

from verl_ext.data.cells import Ambiguous
from verl_ext.data.numbers import is_number

_WITH_DECIMAL_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+|\d+)(?:,\d+)?(?: ?[%€])?")
# 1,200 and 1.200 can be read either way.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}(?: ?[%€])?")


def decimal_sign(answers: Sequence[str]) -> str | None:
    """Return the decimal sign that the answers show. None if they show neither, or both."""
    signs = {
        "," if _WITH_DECIMAL_COMMA.fullmatch(answer) else "."
        for answer in answers
        if re.search(r"\d[,.]\d", answer) and bool(_WITH_DECIMAL_COMMA.fullmatch(answer)) != is_number(answer)
    }
    return signs.pop() if len(signs) == 1 else None


def with_decimal_point(answer: str, sign: str | None) -> str:
    """Return a number as the graders read it, given its file's decimal sign. Other text stays as it is."""
    if sign is None and _EITHER.fullmatch(answer):
        raise Ambiguous(
            f"in a file with semicolons, {answer} may be a decimal or a whole number. "
            "Write numbers as 1200 or 1.2, or save the file with commas between its columns"
        )
    if sign == "," and _WITH_DECIMAL_COMMA.fullmatch(answer):
        return re.sub(r"[. \u00a0\u202f](?=\d)", "", answer).replace(",", ".")
    return answer
