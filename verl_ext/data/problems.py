"""One source's rows as problems, with an account of every row that is not one."""

import hashlib
import json
import re
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from verl_ext.data.answers import after_hashes, answer_of, final_answer
from verl_ext.data.assembly import (
    add_choices,
    answering,
    cell,
    choices_of,
    is_text,
    letter_of,
    prompt_of,
    spelling,
)
from verl_ext.data.cells import Ambiguous, Messages, as_messages, as_text
from verl_ext.data.choices import TEXTS_KEY
from verl_ext.data.columns import Columns, Reading, choose_columns, missing_column, plain_name
from verl_ext.data.decimals import decimal_sign, with_decimal_point
from verl_ext.data.readers.records import ROW_CHARACTERS, Record, Source, repeats_header, too_long
from verl_ext.errors import UsageError

# JSON rows may lack a key, so the columns are those of this many.
_ROWS_FOR_COLUMNS = 100
_SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"}
# How R, pandas and databases write a missing value.
_MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "<NA>", "NULL", "\\N"}
_NO_CHOICE = "\0"
_MEDIA_FILE = re.compile(r"^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Problem:
    number: int
    """Among the source's records, from 0."""
    place: str
    messages: Messages
    truth: Any
    """The answer as text, or as the list or mapping that the file has."""
    others: dict[str, Any]
    """The other columns, or in verl's layout all of them."""
    key: bytes
    """The same for prompts that differ only in spacing."""

    @property
    def answer(self) -> str:
        if isinstance(self.truth, str):
            return self.truth
        return json.dumps(self.truth, ensure_ascii=False, default=str)


@dataclass
class Tally:
    rows: int
    first: str


@dataclass
class Account:
    """By reason, the rows that were left out, and those that were changed or look doubtful."""

    dropped: dict[str, Tally] = field(default_factory=dict)
    remarks: dict[str, Tally] = field(default_factory=dict)

    def drop(self, reason: str, place: str) -> None:
        self.dropped.setdefault(reason, Tally(0, place)).rows += 1

    def remark(self, text: str, place: str) -> None:
        self.remarks.setdefault(text, Tally(0, place)).rows += 1


@dataclass(frozen=True)
class _Layout:
    columns: Columns
    reading: Reading
    names: list[str]
    answering: str | None
    """How an answer names its choice."""
    decimal_sign: str | None
    """None where the file leaves it open."""


def read_problems(source: Source, reading: Reading, account: Account) -> tuple[Columns, Iterator[Problem]]:
    head = list(islice(source.records, _ROWS_FOR_COLUMNS))
    if not head:
        raise UsageError(f"{source.name} has no rows. Export it again, with the rows under the header.")
    names: dict[str, str] = {}
    for record in head:
        # Spellings that one row has side by side are different columns.
        known = set(names.values())
        names |= {name: plain_name(name) for name in record.values if plain_name(name) not in known}
    columns = choose_columns(list(names), reading, source.name, [record.values for record in head])
    # A structure under such a name is no passage.
    body = (
        name
        for name in columns.body
        if plain_name(name) == "table" or all(is_text(cell(row.values, name) or "") for row in head)
    )
    columns, way = replace(columns, body=tuple(body)), None
    if columns.choices:
        # Whether an index counts from 0 or from 1 may show only in the last row.
        head += source.records
        way = answering([record.values for record in head], columns)
        columns = columns if way else replace(columns, choices=())
    sign: str | None = "."
    if source.decimal_commas:
        head += source.records
        sign = decimal_sign([as_text(cell(record.values, columns.answer)) for record in head])
    layout = _Layout(columns, reading, list(names), way, sign)

    def problems() -> Iterator[Problem]:
        for number, record in enumerate(chain(head, source.records)):
            where = f"{source.name}, {record.place}"
            try:
                problem = (_as_it_is if columns.verl_layout else _cleaned)(number, record, layout, account)
            except Ambiguous as error:
                raise UsageError(f"{where}: {error}.") from None
            except UnicodeEncodeError:
                raise UsageError(f"{where}: it holds half of a character. Repair or remove it.") from None
            texts = (problem.answer, *(str(turn["content"]) for turn in problem.messages))
            if sum(map(len, texts)) > ROW_CHARACTERS:
                raise too_long(where)
            needs_answer = reading.needs_answers and not columns.verl_layout
            if number == 0 and needs_answer and columns.answer is None and not problem.answer:
                raise missing_column("answer", None, list(names), source.name)
            if reason := _reason_to_drop(problem, record, needs_answer):
                account.drop(reason, record.place)
            else:
                yield problem

    return columns, problems()


def _reason_to_drop(problem: Problem, record: Record, needs_answer: bool) -> str | None:
    prompts = [turn["content"] for turn in problem.messages if turn["role"] != "system" and turn["content"]]
    if not prompts:
        return "no prompt"
    if repeats_header(record.values):
        return "the header again"
    if str(prompts[0]).lower().rstrip(":") in ("total", "totals", "grand total"):
        return "a row of totals"
    if problem.answer in _SPREADSHEET_ERRORS or str(prompts[0]) in _SPREADSHEET_ERRORS:
        return "a spreadsheet error"
    if problem.answer == _NO_CHOICE:
        return "an answer that is none of its choices"
    return "no answer" if needs_answer and not problem.answer else None


def _cleaned(number: int, record: Record, layout: _Layout, account: Account) -> Problem:
    others, columns, reading = dict(record.values), layout.columns, layout.reading
    messages = prompt_of(others, columns, reading.template, layout.names)
    choices = choices_of(others, columns)
    for used in (columns.prompt, columns.context):
        _take(others, used)
    answer = answer_of(_take(others, columns.answer))
    for name in (name for name, value in others.items() if _is_media(name, value)):
        raise Ambiguous(
            f"the column {name!r} holds media, which the prompt would lack. Remove it, or give the rows "
            "in verl's columns: prompt, reward_model, and images or videos"
        )
    if system := as_text(_take(others, columns.system)):
        messages.insert(0, {"role": "system", "content": system})
    if messages and messages[-1]["role"] == "assistant":
        last_turn = messages.pop()["content"]
        answer = answer if columns.answer else last_turn
        use = "is left out" if columns.answer else "is the answer"
        account.remark(f"the assistant's last turn {use}", record.place)
    # A user's own reward keeps the answer that it was written for, where the prompt is as it was.
    as_it_was = not reading.needs_answers and choices and messages and choices.are_in(messages[-1]["content"])
    if choices and layout.answering and answer and not as_it_was:
        add_choices(messages, choices)
        others[TEXTS_KEY], answer = (
            choices.texts,
            letter_of(choices, as_text(answer), layout.answering) or _NO_CHOICE,
        )
        account.remark(f"the answer was {layout.answering}, and is its choice's letter", record.place)
    elif isinstance(answer, str):
        final, how = (final_answer if reading.needs_answers else after_hashes)(answer)
        if how:
            others.setdefault("solution", answer)
            account.remark(how, record.place)
        answer = final
        if reading.needs_answers:
            answer = "" if final in _MISSING else with_decimal_point(final, layout.decimal_sign)
        if answer and answer != final:
            account.remark("the answer's decimal comma is now a point", record.place)
    problem = Problem(number, record.place, messages, answer, others, _key(messages))
    # Raises here, where the place is known, on what Parquet could not store.
    problem.answer.encode()
    return problem


def _as_it_is(number: int, record: Record, _layout: _Layout, _account: Account) -> Problem:
    """A row in verl's layout."""
    values, reward = record.values, record.values.get("reward_model")
    messages = values.get("prompt") or []
    if not isinstance(messages, list):
        messages = as_messages(messages)
        values = values | {"prompt": messages}
    if not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in messages):
        raise Ambiguous('a chat message needs a "role" and a "content"')
    if not isinstance(reward, dict) or "ground_truth" not in reward:
        raise Ambiguous('reward_model needs a "ground_truth". Add it, or use verl-ext data --answer-column')
    truth = reward["ground_truth"]
    answer = "" if truth is None else str(truth)
    return Problem(number, record.place, messages, answer, values, _key(messages))


def _is_media(name: str, value: Any) -> bool:
    if plain_name(name) not in ("image", "imageurl", "imagepath", "video", "audio"):
        return False
    return bool(_MEDIA_FILE.search(value) if isinstance(value, str) else isinstance(value, Sized) and value)


def _take(values: dict[str, Any], column: str | None) -> Any:
    name = spelling(values, column)
    return None if name is None else values.pop(name)


def _key(messages: Messages) -> bytes:
    text = "\0".join(" ".join(str(turn["content"]).split()) for turn in messages)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()
