"""From the user's files to training and validation tables, and to Parquet."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verl_ext.common.files import replacing
from verl_ext.common.wording import one_line
from verl_ext.data.cells import Messages
from verl_ext.data.columns import Columns, Reading
from verl_ext.data.numbers import is_number
from verl_ext.data.problems import Account, Problem, Tally, read_problems
from verl_ext.data.readers import open_sources, sets_in
from verl_ext.data.readers.arrow import FORMAT_KEY, FORMAT_VERSION, VALIDATION_SPLITS
from verl_ext.data.readers.records import Source
from verl_ext.data.verl_table import joined_tables, verl_table
from verl_ext.errors import UsageError, refusing_os_errors

CountTokens = Callable[[Sequence[Messages]], list[int]]

# Unless told otherwise, a tenth of the prompts is held out, and no more than a CPU validates in minutes.
_VAL_SHARE, _VAL_PROMPTS = 0.1, 200
_BATCH = 512
_A_SPLIT = re.compile(rf"(data|train|{'|'.join(VALIDATION_SPLITS)}|\d+)([-_]\d.*)?")


@dataclass(frozen=True)
class Lengths:
    count_tokens: CountTokens
    limit: int | None = None


@dataclass
class Loaded:
    """What one source held."""

    source: Source
    columns: Columns
    account: Account
    problems: list[Problem] = field(default_factory=list)
    tokens: MutableSequence[int] = field(default_factory=lambda: array("i"))
    not_numbers: Tally | None = None
    digest: str = ""
    """Of the prompts and answers, whatever the file's name, format and blank lines."""


@dataclass
class Prepared:
    train: pa.Table
    val: pa.Table | None
    loaded: list[Loaded]
    validates_on_training: bool
    """Whether the user has given every training prompt for validation too."""
    digests: tuple[str, str]
    """Of the sources of `train`, and of those of `val`."""


# A source, and those of its problems that go into a table.
_Part = tuple[Loaded, list[Problem]]


def prepare(
    train_name: str,
    val_name: str | None,
    reading: Reading,
    val_fraction: float | None = None,
    lengths: Lengths | None = None,
) -> Prepared:
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise UsageError(f"--val-fraction {val_fraction:g} must be 0, or a share below 1 such as 0.1.")
    if val_name and val_fraction is not None:
        raise UsageError("--val-file and --val-fraction each say what to validate on. Give one.")
    loaded: list[Loaded] = []
    train: list[_Part] = []
    val: list[_Part] = []

    def whole(source: Source) -> _Part:
        loaded.append(part := _load(source, reading, lengths))
        return part, part.problems

    own = [open_sources(name, reading) for name in sets_in(train_name)]
    given = [open_sources(name, reading) for name in sets_in(val_name)] if val_name else []
    for source, held_out in own:
        part, problems = whole(source)
        if not given and (held_out is None or val_fraction is not None):
            problems, aside = _split(problems, val_fraction)
            val += [(part, aside)] if aside else []
        elif not given and held_out:
            val.append(whole(held_out))
        train.append((part, problems))
    val += [whole(held_out or source) for source, held_out in given]
    digests = _digest(train), _digest(val or train)
    apart = _without_prompts_of(val, train)
    return Prepared(_table(apart or train), _table(val) if val else None, loaded, not apart, digests)


def _without_prompts_of(val: list[_Part], train: list[_Part]) -> list[_Part]:
    """Return the training rows whose prompts are not held out. A set with none is left out."""

    def identity(problem: Problem) -> tuple[bytes, int]:
        # One text may be asked about many pictures.
        return problem.key, hash(repr([problem.others.get(name) for name in ("images", "videos", "audios")]))

    held_out = {identity(problem) for _, problems in val for problem in problems}
    keys = {key for key, _ in held_out}
    shared = [[p for p in problems if p.key in keys and identity(p) in held_out] for _, problems in train]
    if sum(map(len, shared)) == sum(len(problems) for _, problems in train):
        return []
    apart = []
    for (part, problems), dropped in zip(train, shared, strict=True):
        numbers = {problem.number for problem in dropped}
        for problem in dropped:
            part.account.remark("not trained on, because the prompt is validated on", problem.place)
        if len(numbers) < len(problems):
            apart.append((part, [problem for problem in problems if problem.number not in numbers]))
    return apart


def prepare_test_sets(name: str, reading: Reading, lengths: Lengths | None) -> list[tuple[Loaded, pa.Table]]:
    """Each set's test split if it has one, and else all of it."""
    sources = (open_sources(one, reading, needs_training_rows=False) for one in sets_in(name))
    loaded = (_load(held_out or source, reading, lengths) for source, held_out in sources)
    return [(part, _table([(part, part.problems)])) for part in loaded]


def _table(parts: list[_Part]) -> pa.Table:
    """Several sets each get a `data_source`, and so their own validation figures."""
    if len(parts) == 1:
        return verl_table(parts[0][1], parts[0][0].columns, parts[0][0].source)
    names = set_names([part.source for part, _ in parts])
    tables = [
        verl_table(rows, part.columns, part.source, name)
        for (part, rows), name in zip(parts, names, strict=True)
    ]
    try:
        return joined_tables(tables)
    except pa.ArrowException as error:
        raise UsageError(
            f"{', '.join(names)} cannot be joined: {one_line(str(error))}. Rename that column in one of them."
        ) from None


def set_names(sources: Sequence[Source]) -> list[str]:
    """A file's name, or its folder's where that is only a split's, as a part of a metric's name."""
    names: list[str] = []
    for source in sources:
        path = Path(re.sub(r" (\(\w+\)|and \d+ more)$", "", source.name))
        words = (word.partition(".")[0] for word in reversed(path.parts))
        name = re.sub(
            r"[^\w-]+", "_", next((word for word in words if word and not _A_SPLIT.fullmatch(word)), "data")
        )
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


def _digest(parts: list[_Part]) -> str:
    digests = [part.digest for part, _ in parts]
    return digests[0] if len(parts) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()[:12]


def write_table(table: pa.Table, path: Path) -> None:
    metadata = {**(table.schema.metadata or {}), FORMAT_KEY: str(FORMAT_VERSION)}
    with refusing_os_errors(f"write {path}", "Choose another folder."), replacing(path) as file:
        pq.write_table(table.replace_schema_metadata(metadata), file, row_group_size=50_000)


def format_of(path: Path) -> int:
    """Return the format version of a file that `write_table` wrote, and 0 for any other."""
    try:
        with path.open("rb") as file:
            return int((pq.read_schema(file).metadata or {}).get(FORMAT_KEY, 0))
    except (pa.ArrowException, OSError):
        return 0


def _load(source: Source, reading: Reading, lengths: Lengths | None) -> Loaded:
    account = Account()
    columns, problems = read_problems(source, reading, account)
    loaded, digest = Loaded(source, columns, account), hashlib.sha256()
    for problem, tokens in _measured(problems, lengths, source):
        digest.update(problem.key + problem.answer.encode(errors="replace"))
        if lengths is not None:
            if lengths.limit is not None and tokens > lengths.limit:
                account.drop(f"a prompt of more than {lengths.limit} tokens", problem.place)
                continue
            loaded.tokens.append(tokens)
        loaded.problems.append(problem)
        if not is_number(problem.answer):
            if loaded.not_numbers is None:
                loaded.not_numbers = Tally(0, f"{problem.place}: {one_line(problem.answer, 60)!r}")
            loaded.not_numbers.rows += 1
    if not loaded.problems:
        reasons = "; ".join(f"{tally.rows:,} with {reason}" for reason, tally in account.dropped.items())
        raise UsageError(f"{source.name} has no usable row: {reasons}. Check its columns and lengths.")
    loaded.digest = digest.hexdigest()[:12]
    return loaded


def _measured(
    problems: Iterator[Problem], lengths: Lengths | None, source: Source
) -> Iterator[tuple[Problem, int]]:
    while batch := list(islice(problems, _BATCH)):
        yield from zip(batch, _counts(batch, lengths, source) if lengths else [0] * len(batch), strict=True)


def _counts(batch: list[Problem], lengths: Lengths, source: Source) -> list[int]:
    try:
        return lengths.count_tokens([problem.messages for problem in batch])
    except Exception as error:
        if len(batch) > 1:
            return [_counts([problem], lengths, source)[0] for problem in batch]
        raise UsageError(
            f"{source.name}, {batch[0].place}: the model's chat template refuses this prompt: "
            f"{one_line(str(error))}. Change its messages."
        ) from error


def _split(problems: list[Problem], fraction: float | None) -> tuple[list[Problem], list[Problem]]:
    """By the prompts' digests: the order of the rows does not matter, and repeats stay on one side."""
    keys = sorted({problem.key for problem in problems})
    wanted = min(len(keys) * _VAL_SHARE, _VAL_PROMPTS) if fraction is None else len(keys) * fraction
    held_out = set(keys[: min(max(round(wanted), 1), len(keys) - 1)] if wanted else ())
    return [p for p in problems if p.key not in held_out], [p for p in problems if p.key in held_out]
