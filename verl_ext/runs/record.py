"""The part of a finished run that a comparison needs, small enough for version control."""

import json
import shutil
import sys
from pathlib import Path

import yaml

from verl_ext.common.secrets import without_secrets
from verl_ext.errors import UsageError
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.samples import first_and_last_sampled, validation_rows
from verl_ext.runs.settings import without_location

_SAMPLES = 3


def check_holds_only_a_record(target: Path) -> None:
    for file in sorted(target.glob("*")):
        if file.name not in ("config.yaml", "metrics.jsonl", "validation"):
            raise UsageError(
                f"{file} is no part of a run's record, and would be lost. Choose another --record."
            )


def record_run(run: RunFolder, target: Path) -> None:
    """A run folder without logs, checkpoints and its own path, and with a few of its responses."""
    check_holds_only_a_record(target)
    draft = RunFolder(target.with_name(f".{target.name}.draft"))
    shutil.rmtree(draft.path, ignore_errors=True)
    draft.validation_file(0).parent.mkdir(parents=True)
    config = without_location(without_secrets(run.read_config() or {}))
    config.get("origin", {}).pop("id", None)
    # A line for each section.
    lines = (
        yaml.safe_dump({key: value}, default_flow_style=True, width=sys.maxsize)
        for key, value in config.items()
    )
    draft.config_file.write_text("".join(f"{line.strip()[1:-1]}\n" for line in lines), encoding="utf-8")
    shutil.copyfile(run.metrics_file, draft.metrics_file)
    for step in first_and_last_sampled(run, run.read_metrics()):
        rows = sorted(validation_rows(run, step), key=lambda row: row["input"])[:_SAMPLES]
        kept = (json.dumps({key: row[key] for key in ("input", "output", "score")}) + "\n" for row in rows)
        draft.validation_file(step).write_text("".join(kept), encoding="utf-8")
    shutil.rmtree(target, ignore_errors=True)
    draft.path.rename(target)
