"""Run the parts of the benchmark and print their tables. docs/speed.md has the method."""

import argparse
import json
import os
from importlib import import_module
from pathlib import Path

from verl_ext.launch.processes.native import keep_freed_memory, shorten_spinning, use_huge_pages

PARTS = ("functions", "training_side", "shapes", "long_rows", "whole_step")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument(
        "--json", type=Path, help="write the speed-ups, and under `details` all else, to this file"
    )
    parser.add_argument("--only", nargs="+", choices=(*PARTS, "data_files", "grader", "ranks"), default=PARTS)
    parser.add_argument("--repeats", type=int, default=3, help="of each training-side measurement")
    parser.add_argument("--rounds", type=int, default=1, help="of the three whole-step runs, taken in turn")
    parser.add_argument("--steps", type=int, default=12, help="of each whole-step run")
    parser.add_argument(
        "--gsm8k", default="openai/gsm8k", help="a hub name, or a folder with train and test files"
    )
    options = parser.parse_args()
    if options.json:
        options.json.touch()

    # Every contender gets the same threads and allocator.
    shorten_spinning()
    keep_freed_memory()
    use_huge_pages()
    os.environ.update(VERL_PLATFORM="cpu", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.environ.update(
        PYTHONWARNINGS="ignore", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    speed_ups: dict[str, float] = {}
    details = {}
    for part in options.only:
        found, details[part] = import_module(part).run(options)
        speed_ups |= found
        if options.json:
            options.json.write_text(json.dumps(speed_ups | {"details": details}, indent=1) + "\n")


if __name__ == "__main__":
    main()
