"""A row's prompt and answer, from all the columns that make up its problem."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from verl_ext.data.cells import Ambiguous, Messages, as_messages, as_text
from verl_ext.data.choices import INSTRUCTION, Choices, way_of_answering
from verl_ext.data.columns import Columns, plain_name
from verl_ext.data.template import fill

Values = Mapping[str, Any]


def spelling(values: Values, column: str | None) -> str | None:
    """Rows of JSON may differ in how they write a name."""
    if column is None or column in values:
        return column
    return next((name for name in values if plain_name(name) == plain_name(column)), None)


def cell(values: Values, column: str | None) -> Any:
    name = spelling(values, column)
    return None if name is None else values[name]


def choices_of(values: Values, columns: Columns) -> Choices | None:
    if len(columns.choices) < 2:
        return Choices.of(cell(values, columns.choices[0])) if columns.choices else None
    return Choices.of({plain_name(name)[-1]: cell(values, name) for name in columns.choices})


def answering(rows: Sequence[Values], columns: Columns) -> str | None:
    """How the answers name their choices. None if they do not, and the columns are something else."""
    pairs = []
    for values in rows:
        with suppress(Ambiguous):
            if (choices := choices_of(values, columns)) and as_text(answer := cell(values, columns.answer)):
                pairs.append((choices, answer))
    return way_of_answering(pairs)


def prompt_of(values: Values, columns: Columns, template: str | None, names: Sequence[str]) -> Messages:
    """`names` are the file's columns, of which a row may lack some."""
    if template:

        def text_of(name: str) -> str | None:
            if (column := spelling(dict.fromkeys(names), name)) is None:
                return None
            choices = choices_of(values, columns) if columns.choices == (column,) else None
            return choices.listed() if choices else _passage(cell(values, column))

        text = as_text(fill(template, text_of))
        # With every column empty, only the template's own words are left.
        return (
            [{"role": "user", "content": text}]
            if text != as_text(fill(template, lambda name: text_of(name) and ""))
            else []
        )
    messages = as_messages(cell(values, columns.prompt))
    if messages and (context := as_text(cell(values, columns.context))):
        messages[-1]["content"] += f"\n\n{context}"
    for turn in [turn for turn in messages if turn["role"] == "user"][:1] if columns.body else ():
        parts = (_passage(cell(values, name)) for name in columns.body)
        turn["content"] = "\n".join(
            [*(part for part in parts if part not in turn["content"]), turn["content"]]
        )
    return messages


def add_choices(messages: Messages, choices: Choices) -> None:
    if messages and not choices.are_in(messages[-1]["content"]):
        messages[-1]["content"] += f"\n{choices.listed()}\n{INSTRUCTION}"


def letter_of(choices: Choices, answer: str, way: str) -> str | None:
    place = choices.places(answer).get(way)
    return None if place is None else ascii_uppercase[place]


def is_text(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(isinstance(item, str) for item in value)
    )


def _passage(value: Any) -> str:
    """Return a cell as text. A list has a line for each item, and a table has bars between its cells."""
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, list):
        return as_text(value)
    return "\n".join(" | ".join(map(_passage, row if isinstance(row, list) else [row])) for row in value)
