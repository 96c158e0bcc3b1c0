"""Which of a file's columns hold the prompt and the answer."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from verl_ext.common.wording import one_line
from verl_ext.errors import NeedsOption

# A name of an earlier group wins. Two of one group are a question for the user.
_PROMPT_NAMES = (
    ("prompt", "question", "problem", "messages", "conversation", "query", "instruction", "input"),
    ("text", "task", "chat", "q"),
)
_ANSWER_NAMES = (
    ("rewardmodel",),
    ("answer", "groundtruth", "finalanswer", "correctanswer", "expectedanswer", "gold", "goldanswer"),
    ("target", "label", "expected", "reference", "correct"),
    ("solution", "output", "response", "completion", "result"),
)
# Beside any other prompt column, `a` is one of several choices.
_SHORT_ANSWER_NAMES = (*_ANSWER_NAMES, ("a",))
_SYSTEM_NAMES = (("system", "systemprompt"),)


@dataclass(frozen=True)
class Reading:
    """What the user has said about a file."""

    prompt_column: str | None = None
    answer_column: str | None = None
    needs_answers: bool = True
    sheet: str | None = None
    encoding: str | None = None

    def header_score(self, names: Iterable[str]) -> int:
        """2 for names with a prompt and an answer column, 1 for a prompt column alone, and else 0."""
        cells = list(names)
        if not _matches(cells, self.prompt_column, _PROMPT_NAMES):
            return 0
        return 2 if _matches(cells, self.answer_column, _SHORT_ANSWER_NAMES) else 1


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    system: str | None
    context: str | None = None
    """Alpaca's `input`, which follows its `instruction`."""

    @property
    def verl_layout(self) -> bool:
        return (self.prompt, self.answer) == ("prompt", "reward_model")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Ground Truth`, `ground_truth` and `groundTruths` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s") or name


def choose_columns(names: Sequence[str], reading: Reading, where: str) -> Columns:
    def one(role: str, named: str | None, usual: Sequence[Sequence[str]]) -> str | None:
        found = _matches(names, named, usual)
        if len(found) > 1:
            raise NeedsOption(
                f"{where}: {' and '.join(map(repr, found))} could each be the {role}. "
                f"Name one with --{role}-column."
            )
        if not found and (named or role == "prompt"):
            raise missing_column(role, named, names, where)
        return found[0] if found else None

    spelled = {plain_name(name): name for name in names}
    context = spelled.get("input") if "instruction" in spelled and not reading.prompt_column else None
    names = [name for name in names if name != context]
    prompt = one("prompt", reading.prompt_column, _PROMPT_NAMES)
    assert prompt is not None
    names = [name for name in names if name != prompt]
    usual = _SHORT_ANSWER_NAMES if plain_name(prompt) == "q" else _ANSWER_NAMES
    answer = one("answer", reading.answer_column, usual)
    return Columns(prompt, answer, next(iter(_matches(names, None, _SYSTEM_NAMES)), None), context)


def missing_column(role: str, named: str | None, names: Sequence[str], where: str) -> NeedsOption:
    wanted = f"no column {named!r}" if named else f"no {role} column"
    remedy = f"Name one with --{role}-column" + (", or use --no-answers." if role == "answer" else ".")
    return NeedsOption(f"{where}: there is {wanted} among {one_line(', '.join(map(repr, names)))}. {remedy}")


def _matches(names: Sequence[str], named: str | None, usual: Sequence[Sequence[str]]) -> list[str]:
    if named in names:
        return [name for name in names if name == named]
    for group in [[named]] if named else usual:
        wanted = set(map(plain_name, group))
        if found := [name for name in names if plain_name(name) in wanted]:
            return found
    return []
