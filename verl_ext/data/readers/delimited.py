"""CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from verl_ext.common.wording import count
from verl_ext.data.columns import Reading
from verl_ext.data.readers import records
from verl_ext.data.readers.records import HEADER_ROWS, ROW_CHARACTERS, Record, Source
from verl_ext.errors import UsageError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


class _BadQuotes(UsageError):
    pass


def read_delimited(path: Path, reading: Reading) -> Source:
    notes: list[str] = []
    text = records.text_of(path, reading, notes).replace("\0", "")
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS + 1))
    separator, skipped, names = _find_header(path, text, reading)
    notes.append(f"separated by {_SEPARATORS[separator]}")
    notes += [f"{count(skipped, 'line')} above the header"] if skipped else []
    quoted = separator != "\t" or _quotes_pair_up(path, text, skipped)
    notes += [] if quoted else ["quotes are text"]

    def rows() -> Iterator[Record]:
        short = []
        for line, cells in _rows(path, text, separator, skipped + 1, quoted):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {line}: {len(cells)} fields under a header of {len(names)}. "
                    f"Put a field that holds {_SEPARATORS[separator]} in double quotes."
                )
            if any(cell.strip() for cell in cells):
                short += [line] * (len(cells) < len(names))
                yield Record(f"line {line}", records.under_header(names, cells))
        # Among such rows, one with an unquoted separator looks whole.
        if short:
            notes.append(
                f"warning: {count(len(short), 'row')} with too few fields (first at line {short[0]})"
            )

    return Source(str(path), rows(), notes, decimal_commas=separator == ";")


def _find_header(path: Path, text: str, reading: Reading) -> tuple[str, int, list[str]]:
    """The separator, the number of lines above the header, and the header."""
    lines = list(islice(records.bounded_lines(text, path), HEADER_ROWS))
    first = "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
    tables = {
        separator: [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
        for separator in (first, *_SEPARATORS)
    }
    separator, index = next(iter(records.best_headers(tables, reading, path).items()))
    return separator, index, records.header_names(tables[separator][index], f"{path}, line {index + 1}")


def _quotes_pair_up(path: Path, text: str, skipped: int) -> bool:
    """Spreadsheets quote in TSV as in CSV. Most programs write TSV with no quoting at all."""
    spans_lines = False
    try:
        for _, cells in _rows(path, text, "\t", skipped + 1, quoted=True):
            spans_lines |= any("\n" in cell for cell in cells)
    except _BadQuotes:
        if spans_lines:
            raise
        return False
    return True


def _rows(
    path: Path, text: str, separator: str, skipped: int, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    # csv's strict mode rejects a space after a closing quote, and its lax mode swallows a stray quote.
    field = rf'(?: *"[^"]*(?:""[^"]*)*" *|(?! *")[^{re.escape(separator)}\n]*)'
    well_formed = re.compile(rf"{field}(?:{re.escape(separator)}{field})*\n?").fullmatch
    taken: list[str] = []
    line, size = skipped + 1, 0

    def remembered() -> Iterator[str]:
        nonlocal size
        for piece in islice(records.bounded_lines(text, path), skipped, None):
            if (size := size + len(piece)) > ROW_CHARACTERS:
                raise records.too_long(f"{path}, line {line}")
            taken.append(piece)
            yield piece

    for cells in csv.reader(
        remembered(),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    ):
        row = "".join(taken)
        if quoted and '"' in row and not well_formed(row):
            raise _BadQuotes(
                f"{path}, line {line}: a field begins with a double quote and does not end with one. "
                'Put the whole field in quotes, and write each quote in it as "".'
            )
        yield line, cells
        line, size = line + len(taken), 0
        taken.clear()
