"""Start one of a study's runs: as a child process, or on Ray's job server."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from verl_ext.common.wording import one_line
from verl_ext.errors import RunFailed, UsageError
from verl_ext.studies.planning import Job

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 25
# A launcher says last why it failed.
_LAST_CHARACTERS = 1000
_UNANSWERED_POLLS = 600


class Running(Protocol):
    def ended(self) -> bool: ...

    def cause_of_failure(self) -> str: ...

    def stop(self) -> None: ...


class LocalRun:
    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # If the study is killed, the run stops in good order.
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self._process = subprocess.Popen(
            [sys.executable, *job.arguments],
            env={**environ, **job.recipe.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            # Or Ctrl-C would reach it twice: from the terminal, and from the study.
            start_new_session=True,
            preexec_fn=prctl and partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def ended(self) -> bool:
        return self._process.poll() is not None

    def cause_of_failure(self) -> str:
        with self._errors as file:
            file.seek(0)
            code = self._process.returncode
            return file.read()[-_LAST_CHARACTERS:] + (
                f"The run was killed by signal {-code}." if code < 0 else ""
            )

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


def job_server(address: str) -> Any:
    from ray.job_submission import JobSubmissionClient

    # Either would win over the address given.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    try:
        return JobSubmissionClient(address)
    except Exception as error:
        raise UsageError(
            f"Cannot reach Ray's job server at {address}: {one_line(str(error))} "
            "Give the dashboard's address."
        ) from error


class SubmittedRun:
    """Outlives a study that is killed, and is picked up again by the next."""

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
                raise RunFailed(
                    "Ray's job server does not answer. The same command picks its jobs up."
                ) from None
            return False
        self._unanswered = 0
        return status.is_terminal()

    def cause_of_failure(self) -> str:
        with suppress(OSError, RuntimeError):
            return str(self._client.get_job_logs(self._id))[-_LAST_CHARACTERS:]
        return f"The job server has its log, under {self._id}."

    def stop(self) -> None:
        self._client.stop_job(self._id)
