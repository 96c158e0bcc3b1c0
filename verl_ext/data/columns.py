"""Which of a file's columns hold the prompt and the answer."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from verl_ext.common.wording import one_line
from verl_ext.data.template import fields_of
from verl_ext.errors import NeedsOption, UsageError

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
    ("answerkey", "answerletter", "correctoption", "gt"),
    ("answerindex", "answeridx", "cop"),
)
# Beside any other prompt column, `a` is one of several choices.
_SHORT_ANSWER_NAMES = (*_ANSWER_NAMES, ("a",))
_SYSTEM_NAMES = (("system", "systemprompt"),)
# What a question is about, in the order in which a prompt has them.
_BODY_NAMES: tuple[str, ...] = (
    "background",
    "context",
    "passage",
    "article",
    "story",
    "paragraph",
    "premise",
    "body",
)
_BODY_NAMES += ("table title", "table")
_CHOICES_NAMES = (("choices", "options", "answerchoices", "answeroptions"), ("endings", "candidates"))
_ONE_CHOICE = re.compile(r"(?:(?:option|choice|answer|op)([a-j0-9])|([a-j]))")


@dataclass(frozen=True)
class Reading:
    """What the user has said about a file."""

    prompt_column: str | None = None
    answer_column: str | None = None
    needs_answers: bool = True
    sheet: str | None = None
    encoding: str | None = None
    template: str | None = None

    def header_score(self, names: Iterable[str]) -> int:
        """2 for names with a prompt and an answer column, 1 for a prompt column alone, and else 0."""
        cells = list(names)
        named = next(iter(fields_of(self.template)), None) if self.template else self.prompt_column
        if not _matches(cells, named, _PROMPT_NAMES):
            return 0
        return 2 if _matches(cells, self.answer_column, _SHORT_ANSWER_NAMES) else 1


@dataclass(frozen=True)
class Columns:
    prompt: str | None
    """None where a template makes it."""
    answer: str | None
    system: str | None
    context: str | None = None
    """Alpaca's `input`, which follows its `instruction`."""
    body: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    """One column with all of them, or one for each."""

    @property
    def verl_layout(self) -> bool:
        return (self.prompt, self.answer) == ("prompt", "reward_model")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Ground Truth`, `ground_truth` and `groundTruths` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s") or name


def choose_columns(
    names: Sequence[str], reading: Reading, where: str, rows: Sequence[Mapping[str, object]]
) -> Columns:
    """`rows` are the first ones."""

    def one(role: str, named: str | None, usual: Sequence[Sequence[str]]) -> str | None:
        # An empty column gives way to a full one.
        full = [name for name in names if any(not _is_empty(row.get(name)) for row in rows)]
        found = _matches(full, named, usual) or _matches(names, named, usual)
        twins = all(len({str(row.get(name)).strip() for name in found}) == 1 for row in rows)
        if len(found) > 1 and not twins:
            raise NeedsOption(
                f"{where}: {' and '.join(map(repr, found))} could each be the {role}. "
                f"Name one with --{role}-column."
            )
        if not found and (named or role == "prompt"):
            raise missing_column(role, named, names, where)
        return found[0] if found else None

    spelled = {plain_name(name): name for name in names}
    guesses = not (reading.prompt_column or reading.template)
    if guesses and not reading.answer_column and {"prompt", "reward_model"} <= set(names):
        return Columns("prompt", "reward_model", None)
    context = spelled.get("input") if "instruction" in spelled and guesses else None
    names = [name for name in names if name != context]
    if reading.template:
        check_template(reading, names, where)
    prompt = None if reading.template else one("prompt", reading.prompt_column, _PROMPT_NAMES)
    names = [name for name in names if name != prompt]
    usual = _SHORT_ANSWER_NAMES if plain_name(prompt or "") == "q" else _ANSWER_NAMES
    answer = one("answer", reading.answer_column, usual)
    columns = Columns(prompt, answer, next(iter(_matches(names, None, _SYSTEM_NAMES)), None), context)
    if columns.verl_layout:
        return columns
    names = [name for name in names if name != answer]
    body = [name for usual in _BODY_NAMES if guesses for name in _matches(names, None, [[usual]])]
    return replace(columns, body=tuple(body), choices=_choices(names))


def check_template(reading: Reading, names: Sequence[str], where: str) -> None:
    if reading.prompt_column:
        raise UsageError("--prompt-template and --prompt-column each say what the prompt is. Give one.")
    fields = fields_of(reading.template or "")
    unknown = [f"{{{name}}}" for name in fields if not _matches(names, name, ())]
    if unknown or not fields:
        fault = f"{unknown[0]}, which is no column" if unknown else "no {column}"
        raise UsageError(
            f"{where}: the prompt template has {fault}. "
            f"The columns are {one_line(', '.join(map(repr, names)))}. For a brace itself, write two."
        )


def _is_empty(value: object) -> bool:
    return value is None or str(value).strip() in ("", "nan", "[]")


def _choices(names: Sequence[str]) -> tuple[str, ...]:
    if whole := _matches(names, None, _CHOICES_NAMES):
        return (whole[0],)
    each = {
        found[1] or found[2]: name for name in names if (found := _ONE_CHOICE.fullmatch(plain_name(name)))
    }
    in_order = "".join(sorted(each))
    complete = len(each) > 1 and any(
        labels.startswith(in_order) for labels in ("abcdefghij", "0123456789", "123456789")
    )
    return tuple(each[label] for label in in_order) if complete else ()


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
