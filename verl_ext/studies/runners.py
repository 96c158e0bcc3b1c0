"""Start a study's runs as child processes or on Ray's job server, and show their progress."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console

from verl_ext.common.wording import one_line
from verl_ext.errors import RunFailed, UsageError
from verl_ext.launch.display import reward_in
from verl_ext.runs.follower import Follower
from verl_ext.runs.record import record_run
from verl_ext.studies.planning import Arms, Job, has_finished

_POLL_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 25
# The cause of a failure is at the end of a launcher's output.
_LAST_CHARACTERS = 1000
_UNANSWERED_POLLS = 600


class Running(Protocol):
    def ended(self) -> bool: ...

    def cause_of_failure(self) -> str: ...

    def stop(self) -> None: ...


def run_jobs(
    jobs: Sequence[Job],
    arms: Arms,
    start: Callable[[Job], Running],
    at_once: int,
    record: Path | None,
    console: Console,
) -> list[Job]:
    """Run the jobs, record each that ends, and return those that failed."""
    waiting, failed = list(jobs), []
    running: dict[Job, Running] = {}
    progress = _Progress(jobs, arms, console)
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                console.print(f"{job}: starting")
                running[job] = start(job)
            time.sleep(_POLL_SECONDS)
            for job, run in list(running.items()):
                ended = run.ended()
                progress.update(job, ended)
                if not ended:
                    continue
                del running[job]
                if not has_finished(job, job.folder, arms):
                    failed.append(job)
                    console.print(f"{job}: failed. {one_line(run.cause_of_failure(), _LAST_CHARACTERS)}")
                # A failed run is recorded too, or its arm would be judged by its better runs alone.
                if record and job.folder.read_config():
                    record_run(job.folder, record)
    except KeyboardInterrupt:
        for run in running.values():
            run.stop()
        raise
    return failed


class _Progress:
    def __init__(self, jobs: Sequence[Job], arms: Arms, console: Console) -> None:
        self._arms, self._console, self._runs = arms, console, len(jobs)
        self._followers = {job: Follower(job.folder, arms[job.arm].settings) for job in jobs}
        self._began, self._steps_done = time.monotonic(), 0

    def update(self, job: Job, ended: bool) -> None:
        follower = self._followers[job]
        if new := follower.new_steps():
            self._steps_done += len(new)
            left = sum(self._arms[other.arm].steps - run.step for other, run in self._followers.items())
            seconds = (time.monotonic() - self._began) / self._steps_done * left
            self._console.print(
                f"{job}: step {follower.step}/{self._arms[job.arm].steps}, "
                f"reward {reward_in(new[follower.step])}  "
                f"[{self._runs - len(self._followers)}/{self._runs} runs ended, "
                f"{timedelta(seconds=round(seconds))} left]"
            )
            for text in follower.new_warnings():
                self._console.print(f"{job}: warning: {text}")
        if ended:
            del self._followers[job]


class LocalRun:
    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # If the study is killed, Linux sends the run a SIGTERM, so that it stops cleanly.
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self._process = subprocess.Popen(
            [sys.executable, *job.arguments],
            env={**environ, **job.recipe.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            # This keeps Ctrl-C from reaching the run twice, from the terminal and from the study.
            start_new_session=True,
            preexec_fn=prctl and partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def ended(self) -> bool:
        return self._process.poll() is not None

    def cause_of_failure(self) -> str:
        code = self._process.returncode
        killed = f"The run was killed by signal {-code}." if code < 0 else ""
        with self._errors as file:
            file.seek(0)
            return file.read()[-_LAST_CHARACTERS:] + killed

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


def job_server(address: str) -> Any:
    from ray.job_submission import JobSubmissionClient

    # Ray would prefer either variable to the address that is given.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    try:
        return JobSubmissionClient(address)
    except Exception as error:
        cause = f"Cannot reach Ray's job server at {address}: {one_line(str(error))}"
        raise UsageError(f"{cause} Give the dashboard's address.") from error


class SubmittedRun:
    """A run on the job server. It outlives a study that is killed, and the next one picks it up."""

    _unanswered = 0

    def __init__(self, job: Job, client: Any) -> None:
        self._client, mark = client, {"verl_ext_run_dir": str(job.folder.path)}
        under_way = [
            other.submission_id
            for other in client.list_jobs()
            if mark.items() <= (other.metadata or {}).items() and not other.status.is_terminal()
        ]
        variables = {"VERL_USE_EXTERNAL_PLUGINS": "auto", **job.recipe.variables}
        settings = [f"{name}={value}" for name, value in variables.items()]
        command = shlex.join(["env", *settings, sys.executable, *job.arguments])
        entrypoint = f"cd {shlex.quote(str(Path.cwd()))} && exec {command}"
        self._id = under_way[0] if under_way else client.submit_job(entrypoint=entrypoint, metadata=mark)

    def ended(self) -> bool:
        # A job server that does not answer for a moment must not end a study of days.
        try:
            status = self._client.get_job_status(self._id)
        except (OSError, RuntimeError):
            self._unanswered += 1
            if self._unanswered > _UNANSWERED_POLLS:
                remedy = "The same command picks its jobs up."
                raise RunFailed(f"Ray's job server does not answer. {remedy}") from None
            return False
        self._unanswered = 0
        return status.is_terminal()

    def cause_of_failure(self) -> str:
        with suppress(OSError, RuntimeError):
            return str(self._client.get_job_logs(self._id))[-_LAST_CHARACTERS:]
        return f"The job server has its log, under {self._id}."

    def stop(self) -> None:
        self._client.stop_job(self._id)
