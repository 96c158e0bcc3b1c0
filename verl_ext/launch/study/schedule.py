"""Take a study's runs in turn, and show how far it has come."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

from rich.console import Console

from verl_ext.launch.study.planning import Arm, Job, finished_folder
from verl_ext.launch.study.runners import Running
from verl_ext.launch.warning_feed import WarningFeed
from verl_ext.runs.curves import REWARD
from verl_ext.runs.record import record_run
from verl_ext.wording import one_line

_POLL_SECONDS = 1.0
_CAUSE = re.compile(r"^(?:error: |The run |Stopped)(?s:.*)", re.MULTILINE)


def run_jobs(
    jobs: Sequence[Job],
    arms: Mapping[str, Arm],
    start: Callable[[Job], Running],
    at_once: int,
    console: Console,
) -> list[Job]:
    """Returns those that failed."""
    waiting, failed = list(jobs), []
    running: list[tuple[Job, Running]] = []
    progress = _Progress(jobs, arms, console)
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                console.print(f"{job}: starting")
                running.append((job, start(job)))
            time.sleep(_POLL_SECONDS)
            for job, run in list(running):
                ended = run.ended()
                progress.update(job)
                if not ended:
                    continue
                running.remove((job, run))
                progress.end(job)
                output = run.output()
                if finished_folder(job, arms[job.arm]) is None:
                    failed.append(job)
                    cause = _CAUSE.search(output)
                    console.print(f"{job}: failed. {one_line(cause[0] if cause else output[-600:], 1000)}")
                elif job.record is not None:
                    record_run(job.folder, job.record.path)
    except KeyboardInterrupt:
        for _, run in running:
            run.stop()
        raise
    return failed


class _Progress:
    def __init__(self, jobs: Sequence[Job], arms: Mapping[str, Arm], console: Console) -> None:
        self._arms, self._console, self._runs = arms, console, len(jobs)
        self._left = {
            job.folder: arms[job.arm].steps - max(job.folder.whole_checkpoints(), default=0) for job in jobs
        }
        # A folder's records from an earlier start are dropped only once the new one is under way.
        self._stamps = {job.folder: self._stamp(job) for job in jobs}
        self._warnings = {job.folder: WarningFeed(job.folder, arms[job.arm].settings) for job in jobs}
        self._began, self._steps_done = time.monotonic(), 0

    def update(self, job: Job) -> None:
        if self._stamps[job.folder] == (stamp := self._stamp(job)):
            return
        self._stamps[job.folder] = stamp
        arm, metrics = self._arms[job.arm], job.folder.read_metrics()
        step = max(metrics, default=0)
        if (gained := self._left[job.folder] - (arm.steps - step)) <= 0:
            return
        self._left[job.folder] -= gained
        self._steps_done += gained
        seconds = (time.monotonic() - self._began) / self._steps_done * sum(self._left.values())
        reward = metrics[step].get(REWARD)
        self._console.print(
            f"{job}: step {step}/{arm.steps}, reward {'?' if reward is None else f'{reward:.2f}'}  "
            f"[{self._runs - len(self._left)}/{self._runs} runs ended, "
            f"{timedelta(seconds=round(seconds))} left]"
        )
        warnings = self._warnings[job.folder]
        for text in (*warnings.from_workers(), *warnings.from_metrics(metrics, ended=step >= arm.steps)):
            self._console.print(f"{job}: warning: {text}")

    def end(self, job: Job) -> None:
        del self._left[job.folder]

    @staticmethod
    def _stamp(job: Job) -> int | None:
        file = job.folder.metrics_file
        return file.stat().st_mtime_ns if file.exists() else None
