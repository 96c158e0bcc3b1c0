"""What was understood of the user's data, in words."""

from collections.abc import Iterator
from statistics import median_low

from verl_ext.common.wording import count, one_line, printable, printable_lines
from verl_ext.data.cells import as_text
from verl_ext.data.choices import TEXTS_KEY
from verl_ext.data.prepare import Loaded, Prepared
from verl_ext.data.problems import Problem

# The sample is the first prompt that fits a few screens.
_SAMPLE_CHARACTERS = 10_000


def describe_data(prepared: Prepared) -> list[tuple[str, str]]:
    rows = [row for part in prepared.loaded for row in describe_set(part)]
    held_out = "none" if prepared.val is None else f"{len(prepared.val):,}"
    rows.append(("split", f"{count(len(prepared.train), 'row')} for training, {held_out} for validation"))
    if prepared.validates_on_training:
        rows.append(("overlap", "warning: every training prompt is validated on, so nothing is held out"))
    elif prepared.val is not None:
        rows.append(("overlap", "none"))
    return rows


def describe_set(part: Loaded) -> Iterator[tuple[str, str]]:
    columns, account, kept = part.columns, part.account, len(part.problems)
    total = kept + sum(tally.rows for tally in account.dropped.values())
    yield "file", one_line(", ".join([part.source.name, *part.source.notes]), 1000)
    named = {role: [name] if isinstance(name, str) else name for role, name in vars(columns).items() if name}
    chosen = ["prompt from the template"] * (columns.prompt is None)
    chosen += [f"{role} {' '.join(map(repr, names))}" for role, names in named.items()]
    others = ", ".join(map(repr, part.problems[0].others))
    if columns.verl_layout:
        yield "columns", "verl's own, kept as they are"
    else:
        yield "columns", one_line(", ".join(chosen) + (f"; in extra_info: {others}" if others else ""))
        if left_out := _left_out(part):
            yield "left out", f"of the prompt: {printable(', '.join(map(repr, left_out)))}"
    yield "rows", f"{total:,} read, {kept:,} kept"
    for label, tallies in (("dropped", account.dropped), ("note", account.remarks)):
        for text, tally in tallies.items():
            yield label, f"{count(tally.rows, 'row')}: {text} (first at {tally.first})"
    if repeats := kept - len({problem.key for problem in part.problems}):
        yield "note", f"{count(repeats, 'row')}: the prompt of an earlier row, kept"
    if not any(problem.answer for problem in part.problems):
        yield "answers", "none"
    elif all(TEXTS_KEY in problem.others for problem in part.problems):
        yield "answers", "letters"
    elif part.not_numbers:
        yield "answers", f"{part.not_numbers.rows:,} not numbers (first at {part.not_numbers.first})"
    else:
        yield "answers", "all numbers"
    if part.tokens:
        lengths = f"{min(part.tokens):,} to {max(part.tokens):,}, median {median_low(part.tokens):,}"
        yield "tokens", f"{lengths} in a prompt, with the chat template"
    sample = next(
        (problem for problem in part.problems if _size(problem) <= _SAMPLE_CHARACTERS), part.problems[0]
    )
    text = "\n".join(f"{turn['role']}: {turn['content']}" for turn in sample.messages)
    yield (
        "sample",
        printable_lines(text) if _size(sample) <= _SAMPLE_CHARACTERS else one_line(text, _SAMPLE_CHARACTERS),
    )
    if sample.answer:
        yield "its answer", one_line(sample.answer)


def _size(problem: Problem) -> int:
    return sum(len(str(turn["content"])) for turn in problem.messages)


def _left_out(part: Loaded) -> list[str]:
    """The columns with words that the prompt lacks."""
    names: dict[str, None] = {}
    for problem in part.problems[:100]:
        prompt = "\n".join(turn["content"] for turn in problem.messages)
        for name, value in problem.others.items():
            texts = (
                value if isinstance(value, list) else value.values() if isinstance(value, dict) else [value]
            )
            words = (as_text(text) for text in texts if isinstance(text, str) and any(map(str.isalpha, text)))
            if name not in part.columns.choices and any(text not in prompt for text in words):
                names[name] = None
    return list(names)
