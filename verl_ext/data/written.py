"""Columns of a prepared table that hold what Arrow's types cannot, and that the data set folds into a row."""

import json
from typing import Any

# The row's `reward_model` and `extra_info` as JSON, where Arrow would pad their keys or change their types.
WRITTEN_KEY = "verl_ext_written"
# The name of the grader of the row's set, where sets need different ones.
GRADER_KEY = "verl_ext_grader"


def as_written(row: dict[str, Any]) -> dict[str, Any]:
    """Return a table's row as the reward should see it."""
    row = dict(row)
    row |= json.loads(row.pop(WRITTEN_KEY, None) or "{}")
    grader = row.pop(GRADER_KEY, None)
    if grader:
        row["extra_info"] = {**(row.get("extra_info") or {}), GRADER_KEY: grader}
    return row
