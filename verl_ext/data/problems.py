"""One source's rows as problems, with an account of every row that is not one."""

import hashlib
import re
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from verl_ext.data.cells import Ambiguous, Messages, as_messages, as_text
from verl_ext.data.columns import Columns, Reading, choose_columns, missing_column, plain_name
from verl_ext.data.readers.records import ROW_CHARACTERS, Record, Source, repeats_header, too_long
from verl_ext.errors import UsageError

# JSON rows may lack a key, so the columns are those of this many.
_ROWS_FOR_COLUMNS = 100
_SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"}
_MEDIA_FILE = re.compile(r"^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)\b", re.IGNORECASE)
_WORKED_SOLUTION = re.compile(r"(?:^|\s)####[ \t]*([^\n#]+)$")


@dataclass(frozen=True, slots=True)
class Problem:
    number: int
    """Among the source's records, from 0."""
    place: str
    messages: Messages
    answer: str
    others: dict[str, Any]
    """The other columns, or in verl's layout all of them."""
    key: bytes
    """The same for prompts that differ only in spacing."""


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


def read_problems(source: Source, reading: Reading, account: Account) -> tuple[Columns, Iterator[Problem]]:
    head = list(islice(source.records, _ROWS_FOR_COLUMNS))
    if not head:
        raise UsageError(f"{source.name} has no rows. Export it again, with the rows under the header.")
    names: dict[str, str] = {}
    for record in head:
        # Spellings that one row has side by side are different columns.
        known = set(names.values())
        names |= {name: plain_name(name) for name in record.values if plain_name(name) not in known}
    columns = choose_columns(list(names), reading, source.name)

    def problems() -> Iterator[Problem]:
        for number, record in enumerate(chain(head, source.records)):
            where = f"{source.name}, {record.place}"
            try:
                problem = (_as_it_is if columns.verl_layout else _cleaned)(number, record, columns, account)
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
    return "no answer" if needs_answer and not problem.answer else None


def _cleaned(number: int, record: Record, columns: Columns, account: Account) -> Problem:
    others = dict(record.values)
    messages = as_messages(_take(others, columns.prompt))
    if (context := as_text(_take(others, columns.context))) and messages:
        messages[-1]["content"] += f"\n\n{context}"
    answer = _take(others, columns.answer)
    answer = as_text(answer.get("ground_truth", answer) if isinstance(answer, dict) else answer)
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
    if worked := _WORKED_SOLUTION.search(answer):
        others.setdefault("solution", answer)
        answer = worked[1].strip()
        account.remark("the answer is what follows ####", record.place)
    # Raises here, where the place is known, on what Parquet could not store.
    answer.encode()
    return Problem(number, record.place, messages, answer, others, _key(messages))


def _as_it_is(number: int, record: Record, _columns: Columns, _account: Account) -> Problem:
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
    if column is None or column in values:
        return values.pop(column) if column else None
    spelled = next((name for name in values if plain_name(name) == plain_name(column)), None)
    return None if spelled is None else values.pop(spelled)


def _key(messages: Messages) -> bytes:
    text = "\0".join(" ".join(str(turn["content"]).split()) for turn in messages)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()
