"""What every reader yields, and the limits that it keeps."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from verl_ext.common.files import decoded
from verl_ext.common.wording import one_line
from verl_ext.data.columns import Reading, check_template, missing_column, plain_name
from verl_ext.data.numbers import is_number
from verl_ext.errors import NeedsOption, UsageError

# Four times a context of a million tokens.
ROW_CHARACTERS = 16_000_000
NESTING = 32
# How far down a table's header may be.
HEADER_ROWS = 50
PACKINGS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# A packed file may grow this many times, or to this size.
_GROWTH, _ALWAYS_BYTES = 500, 1 << 26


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


def text_of(path: Path, reading: Reading, notes: list[str]) -> str:
    data = _unpacked(path)
    try:
        text, encoding = decoded(data, path, reading.encoding, "Save it as UTF-8, or name its --encoding.")
    except UsageError as error:
        raise NeedsOption(error) from None
    sign = None if encoding.lower().startswith(("utf", "ascii")) else re.search(r"[^\0-\x7f]", text)
    if sign:
        # The user can tell from these words whether the encoding is the right one.
        start = text.rfind("\n", 0, sign.start()) + 1
        words = text[max(start, sign.start() - 30) : sign.start() + 40].partition("\n")[0]
        number = text.count("\n", 0, start) + 1
        notes.append(f"read as {encoding} (line {number}: {words!r}; if that is garbled, give --encoding)")
    return text


def _unpacked(path: Path) -> bytes:
    data = path.read_bytes()
    # A browser may have unpacked it and kept its name.
    if path.suffix.lower() not in PACKINGS or not data.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        return data
    limit, chunks = max(_GROWTH * len(data), _ALWAYS_BYTES), []
    try:
        stream = pa.CompressedInputStream(pa.BufferReader(data), PACKINGS[path.suffix.lower()])
        while chunk := stream.read(1 << 24):
            chunks.append(chunk)
            if len(chunks) << 24 > limit + (1 << 24):
                raise UsageError(f"{path} unpacks to over {_GROWTH} times its size. Unpack it yourself.")
    except OSError as error:
        raise UsageError(f"{path} cannot be unpacked: {one_line(str(error))}. Download it again.") from None
    return b"".join(chunks)


def bounded_lines(text: str, name: object) -> Iterator[str]:
    for number, line in enumerate(re.finditer(".*\n|.+", text), start=1):
        if line.end() - line.start() > ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        # Files that were joined keep their byte-order marks.
        yield line[0].removeprefix("\ufeff")


def too_long(where: str) -> UsageError:
    return UsageError(f"{where}: a row may have {ROW_CHARACTERS:,} characters. Shorten or remove this one.")


def best_headers(tables: Mapping[str, list[list[str]]], reading: Reading, path: Path) -> dict[str, int]:
    """The tables whose top rows hold the most likely header, each with the first place where it stands."""
    scores = {name: [reading.header_score(row) for row in rows] for name, rows in tables.items()}
    if not (best := max(chain([0], *scores.values()))):
        # The right separator gives the most rows of one width.
        rows = max(tables.values(), key=_rows_of_one_width, default=[])
        widest = max(rows[:5], key=len, default=[])
        if any(is_number(cell.strip()) or cell.strip().endswith(("?", ".")) for cell in widest):
            raise UsageError(
                f"{path} has no header: it begins with {one_line(', '.join(map(repr, widest)), 100)}. "
                "Add a first line that names the columns, such as question and answer."
            )
        if reading.template:
            check_template(reading, widest, str(path))
        raise missing_column("prompt", reading.prompt_column, widest, str(path))
    return {name: found.index(best) for name, found in scores.items() if best in found}


def _rows_of_one_width(rows: list[list[str]]) -> int:
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def header_names(cells: Sequence[str], where: str) -> list[str]:
    """Without the empty columns at the end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name in repeated(filter(None, names)):
        raise UsageError(f"{where}: two columns are named {name!r}. Rename or remove one.")
    return names


def under_header(names: Sequence[str], cells: Sequence[object]) -> dict[str, Any]:
    return {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]


def repeats_header(values: dict[str, Any]) -> bool:
    return all(
        isinstance(value, str) and len(value) < 100 and plain_name(value) == plain_name(name)
        for name, value in values.items()
    )
