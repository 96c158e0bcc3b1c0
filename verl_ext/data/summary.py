"""What was understood of the user's data, in words."""

from collections.abc import Iterator
from statistics import median_low

from verl_ext.common.wording import count, one_line
from verl_ext.data.prepare import Loaded, Prepared


def describe_data(prepared: Prepared) -> list[tuple[str, str]]:
    rows = [row for part in prepared.loaded for row in _describe(part)]
    held_out = "none" if prepared.val is None else f"{len(prepared.val):,}"
    rows.append(("split", f"{count(len(prepared.train), 'row')} for training, {held_out} for validation"))
    if prepared.overlap:
        shared = count(prepared.overlap.rows, "validation prompt")
        rows.append(("overlap", f"warning: training also has {shared} (first at {prepared.overlap.first})"))
    elif prepared.val is not None:
        rows.append(("overlap", "none"))
    return rows


def _describe(part: Loaded) -> Iterator[tuple[str, str]]:
    columns, account, kept = part.columns, part.account, len(part.problems)
    total = kept + sum(tally.rows for tally in account.dropped.values())
    yield "file", one_line(", ".join([part.source.name, *part.source.notes]))
    chosen = [f"{role} {name!r}" for role, name in vars(columns).items() if name]
    others = ", ".join(map(repr, part.problems[0].others))
    if columns.verl_layout:
        yield "columns", "verl's own, kept as they are"
    else:
        yield "columns", one_line(", ".join(chosen) + (f"; in extra_info: {others}" if others else ""))
    yield "rows", f"{total:,} read, {kept:,} kept"
    for label, tallies in (("dropped", account.dropped), ("note", account.remarks)):
        for text, tally in tallies.items():
            yield label, f"{count(tally.rows, 'row')}: {text} (first at {tally.first})"
    if repeats := kept - len({problem.key for problem in part.problems}):
        yield "note", f"{count(repeats, 'row')}: the prompt of an earlier row, kept"
    if not any(problem.answer for problem in part.problems):
        yield "answers", "none"
    elif part.not_numbers:
        yield "answers", f"{part.not_numbers.rows:,} not numbers (first at {part.not_numbers.first})"
    else:
        yield "answers", "all numbers"
    if part.tokens:
        lengths = f"{min(part.tokens):,} to {max(part.tokens):,}, median {median_low(part.tokens):,}"
        yield "tokens", f"{lengths} in a prompt, with the chat template"
    sample = part.problems[0]
    yield "sample", one_line(" | ".join(f"{turn['role']}: {turn['content']}" for turn in sample.messages))
    if sample.answer:
        yield "its answer", one_line(sample.answer)
