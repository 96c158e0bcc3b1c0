"""Find the encoding in which a text file was saved."""

import codecs
import re
from functools import partial
from pathlib import Path

from verl_ext.errors import UsageError

WINDOWS = "windows-1252"
# UTF-32's first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CHUNK_BYTES = 1 << 20
# Western text has its accents among plain letters. Whole words without one are another alphabet.
_ANOTHER_ALPHABET = re.compile(rb"[\x80-\xff]{4,}|(?:[\x81-\x9f][\x40-\x7e]){3,}")
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x88][\x80-\xbf]")


def find_encoding(path: Path, named: str | None = None, remedy: str = "Save it as UTF-8.") -> str:
    """An encoding in which the whole file reads."""
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), named or _wide_encoding(head))
    if encoding is not None:
        line = _first_bad_line(path, encoding)
    elif (line := _first_bad_line(path, encoding := "utf-8")) is not None and _looks_western(path):
        line = _first_bad_line(path, encoding := WINDOWS)
    if line is not None:
        raise UsageError(f"{path}, line {line}: this is not {encoding} text. {remedy}")
    return encoding


def _wide_encoding(head: bytes) -> str | None:
    """Without a mark, UTF-16 shows in the zero that goes with each Latin letter."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= len(head) / 8:
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _first_bad_line(path: Path, encoding: str) -> int | None:
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError:
        raise UsageError(f"The encoding {encoding} is not known. Use a name such as cp1251.") from None
    line = 1
    with path.open("rb") as file:
        try:
            for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            return line + before.count(b"\n")
    return None


def _looks_western(path: Path) -> bool:
    with path.open("rb") as file:
        foreign = accents = 0
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            if _UTF8_LETTER.search(chunk):
                return False
            foreign += sum(map(len, _ANOTHER_ALPHABET.findall(chunk)))
            accents += len(chunk.translate(None, bytes(range(128))))
    return 3 * foreign <= accents
