"""How the time and memory of `verl-ext data` grow with the file."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from measuring import print_table

SIZES = (100_000, 1_000_000)
# The file's ending, and whether tokens are counted.
CASES = (
    ("csv", False),
    ("jsonl", False),
    ("json", False),
    ("parquet", False),
    ("xlsx", False),
    ("jsonl", True),
)


def run(_options: Namespace) -> tuple[dict[str, float], Any]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for ending, tokens in CASES:
            files = (Path(scratch, f"{rows}.{ending}") for rows in SIZES)
            results[ending + ", counting tokens" * tokens] = [_measure(file, tokens) for file in files]
    rows = [
        [name, *(f"{run['seconds']:.1f} s, {run['memory']:.2f} GB" for run in runs)]
        for name, runs in results.items()
    ]
    print_table(
        "verl-ext data: CPU time and peak memory", ["file", *(f"{rows:,} rows" for rows in SIZES)], rows
    )
    return {}, results


def _measure(file: Path, tokens: bool) -> dict[str, float]:
    # Written by another process, because a child's peak memory starts at its parent's.
    subprocess.run([sys.executable, __file__, file], check=True)
    command = [sys.executable, "-m", "verl_ext", "data", file, "--out", file.with_suffix("")]
    with subprocess.Popen([*command, *["--no-tokens"] * (not tokens)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"verl-ext data failed on {file.name}.")
    return {"seconds": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss / 2**20}


def _write(file: Path) -> None:
    rows = [
        {
            "question": f"A shop has {n} boxes of {n % 97} pens, and sells {n % 13}. How many are left?",
            "answer": str(n),
        }
        for n in range(int(file.stem))
    ]
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if file.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(rows), file)
    elif file.suffix == ".xlsx":
        from openpyxl import Workbook

        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
        book.save(file)
    elif file.suffix == ".csv":
        with file.open("w", newline="") as opened:
            csv.writer(opened).writerows(table)
    else:
        file.write_text(json.dumps(rows) if file.suffix == ".json" else "\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
