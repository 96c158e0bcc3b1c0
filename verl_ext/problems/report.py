"""A run's problems by status, for a terminal and for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from verl_ext.common.files import replacing
from verl_ext.common.wording import count, one_line
from verl_ext.errors import UsageError, refusing_os_errors
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.problems import STATUSES, problem_rows, ranked
from verl_ext.studies.report.sections import Section

Row = Mapping[str, Any]

_COLUMNS = ["problem", "status", "attempts", "pass_rate", "mean_reward", "prompt", "ground_truth"]
_COLUMNS += ["common_answer", "common_answer_count", "history"]
_SHOWN, _PROMPT_WIDTH = 10, 100
# A spreadsheet would run such a text as a formula. A signed number is none.
_FORMULA = re.compile(r"[=@]|[-+](?![\d.]+$)")


def ranked_problems(run: Path) -> list[dict[str, Any]]:
    rows = problem_rows(RunFolder.open(run).path)
    if not rows:
        raise UsageError(
            f"{run} has no record of its problems. It gets one with the next step that it trains."
        )
    return ranked(rows)


def sections(rows: Sequence[Row]) -> Iterator[Section]:
    by_status = {status: [row for row in rows if row["status"] == status] for status in STATUSES}
    shares = [[name, f"{len(some):,}", f"{len(some) / len(rows):.0%}"] for name, some in by_status.items()]
    attempts = count(sum(row["attempts"] for row in rows), "attempt")
    yield Section(f"{count(len(rows), 'problem')}, {attempts}", [], ["status", "problems", "share"], shares)
    for status, some in by_status.items():
        if some and status != "mixed":
            title = status.capitalize() + (f", {_SHOWN} of {len(some):,}" if len(some) > _SHOWN else "")
            cells = [_cells(row) for row in some[:_SHOWN]]
            yield Section(title, [], list(cells[0]), [list(row.values()) for row in cells])


def _cells(row: Row) -> dict[str, str]:
    cells = {"prompt": one_line(row["prompt"], _PROMPT_WIDTH), "ground truth": row["ground_truth"] or ""}
    if row["status"] == "never solved":
        answer, times = row["common_answer"], row["common_answer_count"]
        cells["most common answer"] = f"{answer} ({count(times, 'time')})" if times else "none found"
    elif row["status"] != "always solved":
        ends = row["history"][0], row["history"][-1]
        cells["first and last"] = " → ".join(f"{solved}/{of} in step {step}" for step, of, solved in ends)
    return cells | {"attempts": f"{row['attempts']:,}", "pass rate": f"{row['pass_rate']:.2f}"}


def write_csv(rows: Sequence[Row], path: Path) -> None:
    with refusing_os_errors(f"write {path}", "Choose another --out."):
        if path.suffix.lower() != ".csv" or (path.exists() and not _is_ours(path)):
            raise UsageError(f"--out {path} must be a new .csv file, or one that this command wrote.")
        # Excel reads a file as UTF-8 only if it begins with a byte order mark.
        with replacing(path) as file:
            text = io.TextIOWrapper(file, "utf-8-sig", newline="")
            table = csv.writer(text)
            table.writerow(_COLUMNS)
            table.writerows([_cell(row[name]) for name in _COLUMNS] for row in rows)
            text.detach()


def _is_ours(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(1000).strip() == ",".join(_COLUMNS)


def _cell(value: object) -> object:
    if isinstance(value, list):
        return ", ".join(f"step {step}: {solved}/{attempts}" for step, attempts, solved in value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
