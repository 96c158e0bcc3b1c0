"""From a file, a folder or a hub name to records."""

import re
from pathlib import Path

from verl_ext.data.columns import Reading
from verl_ext.data.readers.arrow import VALIDATION_SPLITS, read_hub, read_parquet
from verl_ext.data.readers.delimited import read_delimited
from verl_ext.data.readers.json_text import read_json
from verl_ext.data.readers.records import Source
from verl_ext.data.readers.workbook import read_workbook
from verl_ext.errors import UsageError, refusing_os_errors

_READERS = {
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
}
_BY_CONTENT = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook}
_KNOWN_SETS = dict.fromkeys(("gsm8k", "openai/gsm8k"), "openai/gsm8k:main")
_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?::[\w.-]+)?", re.ASCII)


def open_sources(name: str, reading: Reading) -> tuple[Source, Source | None]:
    """The training rows, and the validation rows that come with a folder or a data set."""
    path = Path(name).expanduser()
    if path.is_dir():
        train, held_out = _file_named(path, "train"), _file_named(path, *VALIDATION_SPLITS)
        if train is None:
            raise UsageError(f"{path} is a folder with no train.parquet, .jsonl or the like. Name a file.")
        return _open_file(train, reading), _open_file(held_out, reading) if held_out else None
    nearby = "/" in name and path.parent.is_dir()
    if not path.exists() and not nearby and path.suffix.lower() not in _READERS and _HUB_NAME.fullmatch(name):
        repository, _, subset = _KNOWN_SETS.get(name.lower(), name).partition(":")
        return read_hub(repository, subset or None)
    return _open_file(path, reading), None


def _open_file(path: Path, reading: Reading) -> Source:
    with refusing_os_errors(f"read {path}", "Check the path."), path.open("rb") as file:
        start = file.read(4096)
    if len(start) < 4096 and not start.strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe"):
        raise UsageError(f"{path} is empty. Export it again.")
    reader = _BY_CONTENT.get(start[:4]) or _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"{path} is of no known kind. Save it as one of: {', '.join(_READERS)}.")
    return reader(path, reading)


def _file_named(folder: Path, *stems: str) -> Path | None:
    readable = [file for file in sorted(folder.iterdir()) if file.suffix.lower() in _READERS]
    for stem in stems:
        files = [file for file in readable if file.stem.lower() == stem]
        if len(files) > 1:
            raise UsageError(f"{folder} has both {files[0].name} and {files[1].name}. Name one.")
        if files:
            return files[0]
    return None
