"""What every reader yields, and the limits that it keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from verl_ext.data.columns import Reading, plain_name
from verl_ext.errors import UsageError
from verl_ext.text_files import WINDOWS, find_encoding

# Four times a context of a million tokens.
ROW_CHARACTERS = 16_000_000
NESTING = 32
# How far down a table's header may be.
HEADER_ROWS = 50


class Record(NamedTuple):
    place: str
    """As the user would look it up: "line 7"."""
    values: dict[str, Any]


@dataclass
class Source:
    name: str
    records: Iterator[Record]
    notes: list[str] = field(default_factory=list)
    """How the file was read. Complete once the records have been."""
    table: Any = None
    """The Arrow table behind the records, where there is one."""
    decimal_commas: bool = False
    """Whether the file comes from a place where 1,234 may be a decimal."""


def encoding_of(path: Path, reading: Reading, notes: list[str]) -> str:
    encoding = find_encoding(path, reading.encoding, "Save it as UTF-8, or name its --encoding.")
    if encoding == WINDOWS and not reading.encoding:
        notes.append(f"not UTF-8, so read as {WINDOWS}")
    return encoding


def bounded_lines(file: IO[str], name: object) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        # Files that were joined keep their byte-order marks.
        yield line.removeprefix("\ufeff")


def too_long(where: str) -> UsageError:
    return UsageError(f"{where}: a row may have {ROW_CHARACTERS:,} characters. Shorten or remove this one.")


def header_place(rows: Sequence[Sequence[str]], reading: Reading) -> tuple[int, int]:
    """The score and index of the row that looks most like a header. The first wins a tie."""
    scores = [reading.header_score(row) for row in rows]
    return max(scores, default=0), scores.index(max(scores)) if scores else 0


def header_names(cells: Sequence[str], where: str) -> list[str]:
    """Without the empty columns at the end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UsageError(f"{where}: two columns are named {name!r}. Rename or remove one.")
        seen.add(name)
    return names


def repeats_header(values: dict[str, Any]) -> bool:
    return all(
        isinstance(value, str) and len(value) < 100 and plain_name(value) == plain_name(name)
        for name, value in values.items()
    )
