"""A reward function in a process of its own: only there can one that hangs be ended."""

import asyncio
import faulthandler
import inspect
import math
import os
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from verl_ext.common.user_code import load_function
from verl_ext.common.wording import one_line
from verl_ext.errors import UsageError

# Its imports may be slow, and may load a model.
_LOADING_SECONDS = 300
_GRACE_SECONDS = 2
_FLOAT32_LIMIT = 3e38


class RewardFailed(Exception):
    pass


class RewardHung(RewardFailed):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"it took more than {seconds:g} s (verl_ext.reward.timeout_seconds)")


def checked(result: Any) -> Any:
    """The result in verl's form, if it is one: a finite number, or a dict with one under "score"."""
    score = result.get("score") if isinstance(result, dict) else result
    try:
        number = math.nan if isinstance(score, str | bytes) else float(score)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < _FLOAT32_LIMIT:
        raise RewardFailed(
            f'it returned {one_line(repr(result), 80)}, not a finite number or {{"score": one}}'
        )
    return {**result, "score": number} if isinstance(result, dict) else number


def describe_error(error: BaseException) -> str:
    if isinstance(error, RewardFailed | UsageError):
        return one_line(str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return one_line(f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})")


class RewardProcess:
    """Serves one call at a time, and starts again after a crash or a hang."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, arguments: dict[str, Any], seconds: float) -> Any:
        if self._running is None:
            self._start()
        return self._ask((arguments, seconds), seconds)

    def close(self) -> int | None:
        if self._running is None:
            return None
        (process, pipe), self._running = self._running, None
        pipe.close()
        process.kill()
        return process.wait()

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"},
            )
        self._running = process, ours
        try:
            self._ask(self._function, _LOADING_SECONDS)
        except RewardFailed:
            self.close()
            raise

    def _ask(self, request: Any, seconds: float) -> Any:
        assert self._running is not None
        pipe, start = self._running[1], time.monotonic()
        try:
            pipe.send(request)
            if not pipe.poll(seconds + _GRACE_SECONDS):
                raise EOFError
            result, error = pipe.recv()
        except (EOFError, OSError):
            code = self.close()
            if time.monotonic() - start >= seconds:
                raise RewardHung(seconds) from None
            raise RewardFailed(f"it ended its process, with exit code {code}") from None
        if error is not None:
            raise RewardFailed(error)
        return result


def _serve(pipe: Connection) -> None:
    try:
        function = load_function(pipe.recv())
    except UsageError as error:
        return pipe.send((None, describe_error(error)))
    pipe.send((None, None))
    while True:
        try:
            arguments, seconds = pipe.recv()
        except EOFError:
            return None
        # Logs where it hung, and ends this process even if nobody is left to do so.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            result = function(**arguments)
            pipe.send((checked(asyncio.run(result) if inspect.iscoroutine(result) else result), None))
        except (Exception, SystemExit) as error:
            pipe.send((None, describe_error(error)))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
