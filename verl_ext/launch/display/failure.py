"""Find the cause of a failed run, under Ray's wrapping or in the log."""

import re
import shutil
from pathlib import Path

from verl_ext.errors import UsageError, WorkerDied, root_cause
from verl_ext.runs.folder import RunFolder

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Ray and the rollout engines put names, process ids and times in front of a line.
_RAISED = re.compile(r"(?:^|[\s.])([A-Z]\w*(?:Error|Exception): .+)$", re.MULTILINE)
_NO_SPACE = re.compile("No space left on device|Disk quota exceeded")
# torch reports a full disk only as a failed write.
_FULL_BYTES = 1 << 20


def explain_failure(error: BaseException, folder: RunFolder, log_start: int) -> str:
    """`log_start` is where this start's part of the log begins."""
    while isinstance(getattr(error, "cause", None), BaseException):
        error = error.cause  # type: ignore[attr-defined]
    if isinstance(error, UsageError | WorkerDied):
        return f"The run stopped: {error}"
    for place in filter(Path.exists, (folder.checkpoints, folder.path)):
        if shutil.disk_usage(place).free < _FULL_BYTES or _NO_SPACE.search(str(error)):
            return (
                f"The run stopped: the disk that holds {place} is full. It needs room for a new checkpoint "
                "beside the last and the best, which are intact. Free some space, or move the run folder."
            )
    with folder.log_file.open("rb") as file:
        file.seek(log_start)
        log = _COLOUR.sub("", file.read().decode(errors="replace"))
    # verl logs an error in a rollout or an engine, and fails later with one that says nothing.
    last = _innermost(error)
    earlier = _RAISED.findall(log.partition("Traceback (most recent call last)")[2])[:1]
    lines = [
        f"The run failed: {last}",
        *(f"The first error was: {text}" for text in earlier if text not in last),
    ]
    return "\n".join([*lines, f"The traceback is in {folder.log_file}"])


def _innermost(error: BaseException) -> str:
    text = _COLOUR.sub("", str(root_cause(error))).strip()
    # An actor that failed to start reports its traceback as text.
    raised = _RAISED.findall(text)
    return raised[-1] if raised else f"{type(root_cause(error)).__name__}: {' '.join(text.splitlines()[:4])}"
