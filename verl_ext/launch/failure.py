"""Find the cause of a failed run, under Ray's wrapping or in the log."""

import re
from pathlib import Path

from verl_ext.errors import root_cause

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Ray starts a worker's lines with its name and process id.
_RAISED = re.compile(r"^(?:\([^)]*\) +)?(?:\w+\.)*(\w*(?:Error|Exception): .+)$", re.MULTILINE)
_ROLLOUT_FAILED = "Error in _run_prompt"


def explain_failure(error: BaseException, log_file: Path, log_start: int) -> str:
    """`log_start` is where this start's part of the log begins."""
    with log_file.open("rb") as file:
        file.seek(log_start)
        log = _COLOUR.sub("", file.read().decode(errors="replace"))
    # verl logs an error in a rollout or a reward and goes on, to fail later with one that says nothing.
    swallowed = [
        text for text in _RAISED.findall(log.partition(_ROLLOUT_FAILED)[2]) if "RayTaskError" not in text
    ]
    lines = [f"The run failed: {_innermost(error)}"]
    lines += [f"Before that, a rollout or its reward failed: {swallowed[0]}"] if swallowed else []
    return "\n".join([*lines, f"The traceback is in {log_file}"])


def _innermost(error: BaseException) -> str:
    while isinstance(getattr(error, "cause", None), BaseException):
        error = error.cause  # type: ignore[attr-defined]
    text = _COLOUR.sub("", str(root_cause(error))).strip()
    # An actor that failed to start reports its traceback as text.
    raised = _RAISED.findall(text)
    return raised[-1] if raised else f"{type(root_cause(error)).__name__}: {' '.join(text.splitlines()[:4])}"
