"""Excel workbooks."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

from verl_ext.common.wording import count
from verl_ext.data.columns import Reading
from verl_ext.data.readers.records import (
    HEADER_ROWS,
    Record,
    Source,
    best_headers,
    header_names,
    under_header,
)
from verl_ext.errors import NeedsOption, UsageError

# Real sheets unpack to about 10 times their size.
_GROWTH = 500
_SMALL_BYTES = 50 << 20


def read_workbook(path: Path, reading: Reading) -> Source:
    notes: list[str] = []

    def records() -> Iterator[Record]:
        with _opened(path) as book:
            sheet, skipped, names = _find_header(book, path, reading)
            notes.append(f"sheet {sheet.title!r}")
            notes.extend([f"{count(skipped, 'row')} above the header"] if skipped else [])
            for number, row in islice(enumerate(sheet.iter_rows(), start=1), skipped + 1, None):
                cells = list(map(_shown, row))
                if any(str(cell).strip() for cell in cells):
                    yield Record(f"row {number}", under_header(names, cells))

    return Source(str(path), records(), notes)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > max(_SMALL_BYTES, _GROWTH * path.stat().st_size):
            raise UsageError(f"{path} unpacks to more than {_GROWTH} times its size. Save it as CSV.")
        # By file object, because openpyxl would go by the name's ending. It warns about styles.
        with path.open("rb") as file, catch_warnings():
            simplefilter("ignore")
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                yield book
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{path} cannot be read as a workbook: {error}. Save it again as .xlsx, without a password."
        ) from error


def _find_header(book: Any, path: Path, reading: Reading) -> tuple[Any, int, list[str]]:
    sheets = {sheet.title: sheet for sheet in book.worksheets if reading.sheet in (None, sheet.title)}
    if not sheets:
        raise UsageError(f"{path} has no sheet {reading.sheet!r}. Choose from: {', '.join(book.sheetnames)}.")
    tops = {}
    for title, sheet in sheets.items():
        # Some programs state a sheet's size wrongly, which would cut it off.
        sheet.reset_dimensions()
        tops[title] = [[str(_shown(cell)) for cell in row] for row in islice(sheet.iter_rows(), HEADER_ROWS)]
    (title, index), *others = (places := best_headers(tops, reading, path)).items()
    if others:
        raise NeedsOption(f"{path} has problems on the sheets {list(places)}. Name one with --sheet.")
    return sheets[title], index, header_names(tops[title][index], f"{path}, row {index + 1}")


def _shown(cell: Any) -> Any:
    """A number as the sheet shows it, where its format changes what it says. A date stays a date."""
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else value
    form = cell.number_format or ""
    if re.fullmatch("00+", form) and value == int(value):
        return f"{int(value):0{len(form)}d}"
    if over := re.search(r"\?/(\?+|\d+)", form):
        return str(Fraction(value).limit_denominator(int(over[1].replace("?", "9"))))
    # Excel keeps 15 digits. Any after them are rounding noise.
    return f"{100 * value:.15g}%" if form.endswith("%") else float(f"{value:.15g}") if value % 1 else value
