"""Take a study's runs in turn, and show how far it has come."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from rich.console import Console

from verl_ext.common.wording import one_line
from verl_ext.launch.display.report import reward_in
from verl_ext.runs.follower import Follower
from verl_ext.runs.record import record_run
from verl_ext.studies.planning import Arms, Job, finished_folder
from verl_ext.studies.runners import Running

_POLL_SECONDS = 1.0


def run_jobs(
    jobs: Sequence[Job],
    arms: Arms,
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
                progress.update(job, ended)
                if not ended:
                    continue
                running.remove((job, run))
                if finished_folder(job, arms) is None:
                    failed.append(job)
                    console.print(f"{job}: failed. {one_line(run.cause_of_failure(), 1000)}")
                elif job.record is not None:
                    record_run(job.folder, job.record.path)
    except KeyboardInterrupt:
        for _, run in running:
            run.stop()
        raise
    return failed


class _Progress:
    def __init__(self, jobs: Sequence[Job], arms: Arms, console: Console) -> None:
        self._console, self._runs = console, len(jobs)
        self._open = {j.folder: (Follower(j.folder, arms[j.arm].settings), arms[j.arm].steps) for j in jobs}
        self._began, self._steps_done = time.monotonic(), 0

    def update(self, job: Job, ended: bool) -> None:
        follower, steps = self._open[job.folder]
        if new := follower.new_steps():
            self._steps_done += len(new)
            left = sum(last - other.step for other, last in self._open.values())
            seconds = (time.monotonic() - self._began) / self._steps_done * left
            self._console.print(
                f"{job}: step {follower.step}/{steps}, reward {reward_in(new[follower.step])}  "
                f"[{self._runs - len(self._open)}/{self._runs} runs ended, "
                f"{timedelta(seconds=round(seconds))} left]"
            )
            for text in follower.new_warnings():
                self._console.print(f"{job}: warning: {text}")
        if ended:
            del self._open[job.folder]
