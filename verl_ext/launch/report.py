"""What the user reads of a run: its plan, its progress, its result."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from verl_ext.launch.warning_feed import WarningFeed
from verl_ext.runs.curves import ACCURACY, ANSWER_FOUND, REWARD, curve
from verl_ext.runs.folder import Metrics, RunFolder
from verl_ext.runs.samples import samples_at
from verl_ext.runs.settings import settings_of_run
from verl_ext.wording import one_line

_POLL_SECONDS = 0.5


def show_rows(console: Console, rows: Iterable[tuple[str, object]]) -> None:
    for label, text in rows:
        console.print(f"  {label:<13} {text}")


@contextmanager
def show_progress(console: Console, folder: RunFolder, first: int, last: int | None) -> Iterator[None]:
    """Follow the metrics file: a bar on a terminal, and a line for each step anywhere else."""
    columns = (BarColumn(bar_width=30), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(
        *columns, console=console, redirect_stdout=False, redirect_stderr=False, refresh_per_second=2
    )
    task = bar.add_task("starting the workers", total=last, completed=first)
    done = threading.Event()
    # Those of an earlier start were shown then.
    warnings = WarningFeed(folder, settings_of_run(folder.read_config() or {}), len(folder.read_warnings()))

    def follow() -> None:
        shown, size, began = first, -1, None
        ended = False
        while not ended:
            ended = done.wait(_POLL_SECONDS)
            for text in warnings.from_workers():
                console.print(f"warning: {text}")
            if size == (size := folder.metrics_file.stat().st_size if folder.metrics_file.exists() else 0):
                continue
            metrics = folder.read_metrics()
            for step, data in metrics.items():
                if step == 0 == shown:
                    bar.update(task, description="training")
                if step <= shown:
                    continue
                began = began or time.monotonic() - data["timing_s/step"]
                shown, status = step, _status(data, (time.monotonic() - began) / (step - first), step, last)
                bar.update(task, completed=step, description=status)
                if not console.is_terminal:
                    console.print(f"step {step}/{last or '?'}  {status}")
                if data.get("actor/nonfinite_frac"):
                    console.print(f"warning: step {step} masked tokens that held NaN or infinity.")
            for text in warnings.from_metrics(metrics, ended=shown == last):
                console.print(f"warning: {text}")

    follower = threading.Thread(target=follow, daemon=True)
    if console.is_terminal:
        bar.start()
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()
        if console.is_terminal:
            bar.stop()


def show_result(console: Console, folder: RunFolder) -> None:
    metrics = folder.read_metrics()
    accuracy = curve(metrics, ACCURACY)
    if accuracy:
        steps = sorted({min(accuracy), max(accuracy)})
        console.print(f"\nValidation at step {' → '.join(map(str, steps))}")
        show_rows(console, (_scores(metrics, steps) | _samples(folder, steps)).items())
    files = (folder.config_file, folder.metrics_file, folder.plot_file, folder.log_file)
    console.print(f"\nFiles in {folder.path}")
    console.print(f"  {', '.join(file.name for file in files if file.exists())}")
    for step in folder.whole_checkpoints()[-1:]:
        console.print(f"  {str(folder.checkpoint(step)).removeprefix(f'{folder.path}/')}")


def _status(data: Mapping[str, Any], step_seconds: float, step: int, last: int | None) -> str:
    reward = "?" if data.get(REWARD) is None else f"{data[REWARD]:.2f}"
    left = f"  {timedelta(seconds=round(step_seconds * (last - step)))} left" if last else ""
    return f"reward {reward}{left}"


def _scores(metrics: Metrics, steps: list[int]) -> dict[str, str]:
    curves = {"accuracy": curve(metrics, ACCURACY), "answer found": curve(metrics, ANSWER_FOUND)}
    return {
        label: " → ".join(f"{values[step]:.3f}" for step in steps)
        for label, values in curves.items()
        if all(step in values for step in steps)
    }


def _samples(folder: RunFolder, steps: list[int]) -> dict[str, str]:
    rows = {}
    for sample in samples_at(folder, steps, limit=1):
        rows["prompt"] = one_line(sample.prompt)
        for label, (text, score) in zip(("before", "after")[-len(steps) :], sample.responses, strict=True):
            rows[label] = f"{one_line(text)}  [reward {score:g}]"
    return rows
